// Picks the variant for a call, or says how to build one.

import { isTensor, shapeOf, storedType } from "./binding.js";
import { boundBytes, reach, tooLarge } from "./dispatch.js";
import { formatOf, rounded } from "./dtypes.js";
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
  const tensors = signature.parameters.filter(isTensor);
  const present = tensors.filter((one) => given.has(one.name) || call.wanted.includes(one));
  // The type of an absent tensor matters only if the body uses it, or it cannot hold the tensor's constant.
  const inUse = new Set([...present.map((one) => one.type), ...signature.typesInBody]);
  const sizes = signature.dimensions.filter((one) => !signature.runTime.includes(one));
  /** @type {Map<string, string | number | undefined>} */
  const fixed = new Map(sizes.map((one) => [one, known.get(one)]));
  for (const one of signature.typeVariables) if (inUse.has(one)) fixed.set(one, "f32");
  for (const [one, dtype] of call.types) fixed.set(one, dtype);

  /** @param {Variant} variant @param {TensorParameter} parameter */
  function suits(variant, parameter) {
    const { name, type, reuses } = parameter;
    if (variant.absent.includes(name)) return !present.includes(parameter);
    if (variant.aliased.includes(name)) return isSameView(given.get(name), given.get(reuses ?? ""));
    if (parameter.default == null || fixed.has(type) || !signature.typeVariables.includes(type)) return true;
    const constant = evaluate(parameter.default, known);
    return rounded(constant, variant.types[type]) === Math.fround(constant);
  }
  const fitting = signature.variants.filter(
    (variant) =>
      [...fixed].every(([one, value]) => (sizes.includes(one) ? variant.sizes : variant.types)[one] === value) &&
      variant.even.every((one) => Number(known.get(one)) % 8 === 0) &&
      tensors.every((parameter) => suits(variant, parameter)),
  );

  const lengths = present.map((parameter) => ({ name: parameter.name, bytes: bytesToBind(context, parameter, call) }));
  const long = lengths.filter(({ bytes }) => bytes > reach(context));
  const reaching = fitting.filter((variant) =>
    long.every(({ name, bytes }) => variant.aliased.includes(name) || bytes <= reach(context, variant.pieces[name])),
  );
  if (reaching.length) return reaching.reduce((best, variant) => (merit(variant) > merit(best) ? variant : best));

  if (long.length) for (const one of signature.runTime) fixed.set(one, known.get(one));
  for (const one of signature.typeVariables) if (!fixed.has(one)) fixed.set(one, "f32");
  const flags = [...fixed].map(([one, value]) => ` --set ${one}=${value}`).join("");
  const command = `\n  ${context.manifest.command} --add -k ${name}${flags}`;
  if ([...fixed.values()].includes("f64")) throw new BackendError("WebGPU has no f64; use f32");
  if (fitting.length) {
    const problem = tooLarge(context, `\`${long[0].name}\``, long[0].bytes);
    throw new BackendError(`${problem}. Request a device with a higher limit, or build it in pieces with:${command}`);
  }
  throw new ArgumentError(`no variant was built for this call. Build it with:${command}`);
}

/** In place is best, then the most specialised, then the fewest bindings. @param {Variant} variant */
function merit({ aliased, absent, even, pieces }) {
  return aliased.length * 1e6 + (absent.length + even.length) * 1e3 - Object.values(pieces).reduce((a, b) => a + b, 0);
}

/** @param {Context} context @param {TensorParameter} parameter @param {Call} call */
function bytesToBind(context, parameter, call) {
  const tensor = call.given.get(parameter.name);
  if (tensor && isDense(tensor.layout)) return boundBytes(context, tensor).reduce((start, end) => end - start);
  return product(shapeOf(parameter, call)) * formatOf(storedType(parameter, call.types)).size;
}
