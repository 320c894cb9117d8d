// Picks the variant for a call, or says how to build one.

import { isTensor } from "./binding.js";
import { boundBytes, reach, tooLarge } from "./dispatch.js";
import { formatOf } from "./dtypes.js";
import { ArgumentError, BackendError } from "./errors.js";
import { evaluate, product } from "./expression.js";
import { isDense } from "./layout.js";

/** @import { Call } from "./binding.js" */
/** @import { Context } from "./library.js" */
/** @import { TensorParameter, Variant } from "./manifest.js" */
/** @import { Tensor } from "./tensor.js" */

/** @param {Tensor} [a] @param {Tensor} [b] */
export function isSameView(a, b) {
  if (!a || !b || a.storage.buffer !== b.storage.buffer) return false;
  const place = (/** @type {Tensor} */ one) => `${one.dtype} ${one.byteOffset} ${one.shape} ${one.strides}`;
  return place(a) === place(b);
}

/** @param {Context} context @param {string} name @param {Call} call */
export function chooseVariant(context, name, call) {
  const { signature, known, given } = call;
  const present = signature.parameters.filter(isTensor).filter(({ name }) => given.has(name));
  present.push(...call.wanted);
  for (const { name, reuses } of present) {
    if (isSameView(given.get(name), given.get(reuses ?? ""))) known.set(`${name}.same`, 1);
  }
  const fitting = signature.variants.filter(({ serves }) => evaluate(serves, known));
  const lengths = present.map((parameter) => ({ name: parameter.name, bytes: bytesToBind(context, parameter, call) }));
  const long = lengths.filter(({ bytes }) => bytes > reach(context));
  const reaching = fitting.filter((variant) =>
    long.every(({ name, bytes }) => variant.aliased.includes(name) || bytes <= reach(context, variant.pieces[name])),
  );
  if (reaching.length) return reaching.reduce((best, variant) => (merit(variant) > merit(best) ? variant : best));

  // The length of a packed row is compiled in, even if it is dynamic.
  const packed = present.map(({ name }) => name).filter((one) => known.has(`${one}.format`));
  const sizes = signature.dimensions.filter((one) => long.length || packed.length || !signature.runTime.includes(one));
  const flags = [...sizes, ...signature.types].map((one) => ` --set ${one}=${known.get(one)}`);
  flags.push(...packed.map((one) => ` --set ${one}=${known.get(`${one}.format`)}`));
  const command = `${context.manifest.command} --add -k ${name}${flags.join("")}`;
  if (signature.types.some((one) => known.get(one) === "f64")) throw new BackendError("WebGPU has no f64; use f32");
  if (fitting.length) {
    const problem = tooLarge(context, `\`${long[0].name}\``, long[0].bytes);
    throw new BackendError(`${problem}. Request a device with a higher limit, or build it in pieces with:\n  ${command}`);
  }
  throw new ArgumentError(known.get("#unsized") ?? call.message("unbuilt", { command }));
}

/** In place is best, then the most specialised, then the fewest bindings. @param {Variant} variant */
function merit({ aliased, absent, even, pieces }) {
  return aliased.length * 1e6 + (absent.length + even.length) * 1e3 - Object.values(pieces).reduce((a, b) => a + b, 0);
}

/** @param {Context} context @param {TensorParameter} parameter @param {Call} call */
function bytesToBind(context, parameter, call) {
  const tensor = call.given.get(parameter.name);
  if (tensor && isDense(tensor.layout)) return boundBytes(context, tensor).reduce((start, end) => end - start);
  const [shape, dtype] = call.formOf(parameter);
  return product(shape) * formatOf(dtype).size;
}
