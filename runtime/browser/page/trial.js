// Runs one case, holds it to what the reference backend gave when the page was built, and times it.

import { formatOf } from "../module/dtypes.js";
import { messageOf } from "../module/errors.js";
import { evaluate, product } from "../module/expression.js";

/** @import { DType, Library, Packed, Tensor } from "../module/api.js" */
/** @import { Expression } from "../module/manifest.js" */

/**
 * @typedef {object} Sample A tensor of a case. `data`, in base 64, repeats to fill it.
 * @property {DType} dtype
 * @property {number[]} shape
 * @property {string} data
 * @property {{ format: string, shape: number[] }} [packed] What its bytes stand for, if they are blocks.
 * @property {string} [expected] For one that is written, every `step`th element of the result.
 * @property {number} step
 * @property {Expression} tolerance
 */

/**
 * @typedef {object} Case
 * @property {string} label
 * @property {string} [skipped] Why it has no data.
 * @property {Record<string, Sample>} tensors
 * @property {Record<string, Expression>} scalars
 * @property {Record<string, string>} types
 */

/** @typedef {{ status: "pass" | "fail" | "skipped", detail?: string, error?: number, seconds?: number }} Verdict */
/** @typedef {Library<Record<string, Function>>} Deg */

const REPLAY_SECONDS = 0.01;
const MOST_CALLS = 100;

/** @param {string} text */
const decoded = (text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0));

/** @param {Deg} deg @param {string} kernel @param {Case} one @returns {Promise<Verdict>} */
export async function runCase(deg, kernel, one) {
  if (one.skipped) return { status: "skipped", detail: one.skipped };
  const verdict = await attempt(deg, kernel, one);
  // `synchronize` reports every failure since the last one, so none may be left for the next case's.
  const late = await deg.synchronize().then(() => "", messageOf);
  return late && verdict.status === "pass" ? { status: "fail", detail: late } : verdict;
}

/** @param {Deg} deg @param {string} kernel @param {Case} one @returns {Promise<Verdict>} */
async function attempt(deg, kernel, one) {
  /** @type {Map<string, Tensor | Packed>} */
  const tensors = new Map();
  try {
    for (const [name, { data, shape, dtype, packed }] of Object.entries(one.tensors)) {
      const period = decoded(data);
      const bytes = new Uint8Array(product(shape) * formatOf(dtype).size).map((_, at) => period[at % period.length]);
      tensors.set(name, packed ? deg.packed(bytes, packed.shape, packed.format) : deg.tensor(bytes.buffer, shape, dtype));
    }
    const scalars = Object.entries(one.scalars).map(([name, value]) => {
      return [name, Array.isArray(value) ? evaluate(value, new Map()) : value];
    });
    const call = () => deg.ops[kernel]({ ...one.types, ...Object.fromEntries([...scalars, ...tensors]) });
    call();
    let error = 0;
    for (const [name, tensor] of tensors) {
      const sample = one.tensors[name];
      if (sample.expected === undefined || !("read" in tensor)) continue;
      const found = relativeError(await tensor.read(), sample);
      const tolerance = evaluate(sample.tolerance, new Map());
      if (!(found <= tolerance)) return { status: "fail", detail: `${name} is not within ${tolerance}`, error: found };
      error = Math.max(error, found);
    }
    const once = await secondsPerCall(deg, call, 1);
    const calls = Math.min(Math.floor(REPLAY_SECONDS / once), MOST_CALLS);
    return { status: "pass", error, seconds: calls > 1 ? await secondsPerCall(deg, call, calls) : once };
  } catch (error) {
    return { status: "fail", detail: messageOf(error) };
  } finally {
    for (const tensor of tensors.values()) tensor.free();
  }
}

/**
 * ‖got − want‖ / ‖want‖, which is NaN or infinite if any NaN is there or an infinity differs.
 * @param {ArrayLike<number>} got @param {Sample} sample
 */
function relativeError(got, { dtype, expected = "", step }) {
  let [distance, length] = [0, 0];
  for (const [place, want] of formatOf(dtype).decode(decoded(expected).buffer).entries()) {
    if (got[place * step] !== want) distance += (got[place * step] - want) ** 2;
    if (Number.isFinite(want)) length += want ** 2;
  }
  return distance === 0 ? 0 : Math.sqrt(distance / length);
}

/** @param {Deg} deg @param {() => unknown} call @param {number} calls */
async function secondsPerCall(deg, call, calls) {
  const graph = deg.record(() => Array.from({ length: calls }, call));
  try {
    await graph.ready();
    const start = performance.now();
    graph.replay();
    await deg.synchronize();
    return (performance.now() - start) / 1000 / calls;
  } finally {
    graph.free();
  }
}
