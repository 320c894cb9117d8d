// Gives a plan's launches their ranges of memory and their uniforms. It also copies between views, by such a plan.

import { BackendError, mebibytes } from "./errors.js";
import { roundDown, roundUp } from "./expression.js";
import { boundsOf, runsOf } from "./layout.js";
import { launchesOf, uniformOf } from "./plan.js";

/** @import { Item, Range } from "./batch.js" */
/** @import { Context } from "./library.js" */
/** @import { Known, Variant } from "./manifest.js" */
/** @import { Storage } from "./memory.js" */
/** @import { Launch } from "./plan.js" */
/** @import { Tensor } from "./tensor.js" */

/** @typedef {{ storage: Storage, byteBounds: number[], itemBytes: number }} Operand A run of dense elements. */

/**
 * The first byte that is bound for an operand, and the one after the last.
 * @param {Context} context @param {Operand} operand
 */
export function boundBytes(context, { storage, byteBounds: [low, high] }) {
  const start = roundDown(low, context.queue.device.limits.minStorageBufferOffsetAlignment);
  return [start, Math.min(roundUp(high, 16), roundDown(storage.buffer.size, 4))];
}

/** How many bytes of a buffer a variant can reach. @param {Context} context @param {number} pieces */
export function reach(context, pieces = 1) {
  const limit = context.queue.device.limits.maxStorageBufferBindingSize;
  // Shaders count elements in 32 bits, with a sign.
  return Math.min(pieces > 1 ? pieces * context.manifest.bindingBytes : limit, 2 ** 31);
}

/** @param {Context} context @param {string} what @param {number} bytes */
export function tooLarge(context, what, bytes) {
  const limit = mebibytes(reach(context));
  return `${what} is ${mebibytes(bytes)}, over the device's maxStorageBufferBindingSize of ${limit}`;
}

/**
 * @param {Context} context @param {Pick<Variant, "pieces" | "grains">} variant
 * @param {Launch[]} launches @param {Map<string, Operand>} operands
 * @param {() => Storage} [unused] Gives a buffer to stand in for a range that is empty, which cannot be bound.
 * @returns {Item[]}
 */
export function itemsFor(context, variant, launches, operands, unused) {
  /** @type {Known} */
  const offsets = new Map();
  /** @type {Map<string, Range[]>} */
  const ranges = new Map();
  for (const [name, operand] of operands) {
    const [start, end] = boundBytes(context, operand);
    const [low, high] = operand.byteBounds;
    const pieces = Object.hasOwn(variant.pieces, name) ? variant.pieces[name] : 1;
    if (end - start > reach(context, pieces)) {
      throw new BackendError(`${tooLarge(context, `\`${name}\``, end - start)}; split the call`);
    }
    const length = pieces > 1 ? context.manifest.bindingBytes : end - start;
    const bound = Array.from({ length: pieces }, (_, piece) => {
      const offset = start + piece * length;
      if (unused && (low === high || offset >= end)) return { storage: unused(), offset: 0, size: 16 };
      return { storage: operand.storage, offset, size: Math.min(length, end - offset) };
    });
    ranges.set(name, bound);
    offsets.set(`${name}.offset`, low === high ? 0 : (low - start) / operand.itemBytes / variant.grains[name]);
  }
  return launches.map((launch) => ({
    dispatch: launch.dispatch,
    groups: launch.groups,
    uniform: uniformOf(launch, offsets),
    ranges: launch.dispatch.bindings.map(({ buffer, piece }) => /** @type {Range[]} */ (ranges.get(buffer))[piece]),
  }));
}

/**
 * The two have one shape and one type, and different buffers.
 * @param {Context} context @param {Tensor} source @param {Tensor} target @returns {Item[]}
 */
export function copyItems(context, source, target) {
  if (source.byteLength === 0) return [];
  const { rank, variants } = context.manifest.copy;
  const runs = runsOf(source.layout, target.layout);
  // What has too many axes for the kernel, or is too long for one binding, goes in parts.
  const tooLong = [source, target].some((one) => one.byteBounds[1] - one.byteBounds[0] + 512 > reach(context));
  if (runs.length > rank || tooLong) {
    const steps = source.shape.map((extent, axis) =>
      extent > 1 ? Math.abs(source.strides[axis]) + Math.abs(target.strides[axis]) : 0,
    );
    const axis = steps.indexOf(Math.max(...steps));
    const middle = Math.floor(source.shape[axis] / 2);
    return [[0, middle], [middle]].flatMap(([start, stop]) => {
      const half = (/** @type {Tensor} */ one) => one.slice(...Array(axis).fill(null), [start, stop]);
      return copyItems(context, half(source), half(target));
    });
  }
  runs.sort((a, b) => Math.abs(b.strides[1]) - Math.abs(a.strides[1]));
  while (runs.length < rank) runs.unshift({ extent: 1, strides: [0, 0] });
  /** @type {Known} */
  const known = new Map(runs.map(({ extent }, axis) => [`extent${axis}`, extent]));
  const operands = new Map(Object.entries({ source, target }));
  for (const [side, [name, { layout }]] of [...operands].entries()) {
    const [lowest, end] = boundsOf(layout);
    known.set(`${name}_span`, end - lowest).set(`${name}_first`, layout.first - lowest);
    for (const [axis, { strides }] of runs.entries()) known.set(`${name}_step${axis}`, strides[side]);
  }
  const variant = variants[source.itemBytes];
  return itemsFor(context, variant, launchesOf(variant.steps, known), operands);
}
