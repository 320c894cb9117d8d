// Where a tensor's elements lie in its buffer: the arithmetic of views. All is counted in elements.

import { ArgumentError, listed, shown } from "./errors.js";
import { product } from "./expression.js";

/** @import { Range } from "./api.js" */

/** @typedef {{ shape: readonly number[], strides: readonly number[], first: number }} Layout */

/** @param {readonly number[]} shape @returns {Layout} */
export function dense(shape, first = 0) {
  if (!Array.isArray(shape) || !shape.every((extent) => Number.isSafeInteger(extent) && extent >= 0)) {
    const given = Array.isArray(shape) ? listed(shape) : shown(shape);
    throw new ArgumentError(`a shape is an array of whole numbers from 0 up, not ${given}`);
  }
  return { shape: [...shape], strides: shape.map((_, axis) => product(shape.slice(axis + 1))), first };
}

/**
 * Joins neighbouring axes that step evenly in every one of these layouts, which have one shape.
 * @param {Layout[]} layouts
 */
export function runsOf(...layouts) {
  /** @type {{ extent: number, strides: number[] }[]} */
  const runs = [];
  for (const [axis, extent] of layouts[0].shape.entries()) {
    const strides = layouts.map((layout) => layout.strides[axis]);
    const last = runs.at(-1);
    if (extent === 1) continue;
    if (last?.strides.every((stride, side) => stride === strides[side] * extent)) {
      Object.assign(last, { extent: last.extent * extent, strides });
    } else runs.push({ extent, strides });
  }
  return runs;
}

/** @param {Layout} layout */
export function isDense(layout) {
  const runs = runsOf(layout);
  return layout.shape.includes(0) || runs.length === 0 || (runs.length === 1 && runs[0].strides[0] === 1);
}

/** Its lowest element, and the one after its highest. @param {Layout} layout */
export function boundsOf({ shape, strides, first }) {
  if (shape.includes(0)) return [first, first];
  const reaches = shape.map((extent, axis) => (extent - 1) * strides[axis]);
  const total = (/** @type {typeof Math.min} */ side) => reaches.reduce((sum, reach) => sum + side(reach, 0), first);
  return [total(Math.min), total(Math.max) + 1];
}

/** @param {Layout} layout @param {readonly number[]} wanted @returns {Layout} */
export function reshaped(layout, wanted) {
  const count = product(layout.shape);
  const gap = Array.isArray(wanted) ? wanted.indexOf(-1) : -1;
  const filled = gap < 0 ? wanted : wanted.with(gap, Math.floor(count / -product(wanted)) || 0);
  const result = dense(filled, layout.first);
  if (product(filled) !== count) {
    throw new ArgumentError(`a tensor of shape ${listed(layout.shape)} cannot take the shape ${listed(wanted)}`);
  }
  if (isDense(layout)) return result;
  const runs = runsOf(layout);
  const strides = [];
  let [left, stride] = [1, 1];
  for (const extent of filled.toReversed()) {
    const run = left === 1 && extent !== 1 && runs.pop();
    if (run) [left, stride] = [run.extent, run.strides[0]];
    if (left % extent) {
      throw new ArgumentError(`no view of this strided tensor has the shape ${listed(filled)}; copy() it first`);
    }
    strides.unshift(stride);
    [left, stride] = [left / extent, stride * extent];
  }
  return { ...result, strides };
}

/** @param {Layout} layout @param {readonly number[]} [axes] @returns {Layout} */
export function permuted({ shape, strides, first }, axes = [...shape.keys()].reverse()) {
  const order = Array.isArray(axes) ? axes.map((axis) => (axis < 0 ? axis + shape.length : axis)) : null;
  if (order?.length !== shape.length || !shape.every((_, axis) => order.includes(axis))) {
    throw new ArgumentError(`the axes should be an array that names each of the tensor's ${shape.length} once`);
  }
  return { shape: order.map((axis) => shape[axis]), strides: order.map((axis) => strides[axis]), first };
}

/** @param {Layout} layout @param {Range[]} ranges @returns {Layout} */
export function sliced(layout, ranges) {
  if (ranges.length > layout.shape.length) {
    throw new ArgumentError(`${ranges.length} ranges are too many for a tensor of shape ${listed(layout.shape)}`);
  }
  const [shape, strides] = /** @type {number[][]} */ ([[], []]);
  let { first } = layout;
  for (const [axis, extent] of layout.shape.entries()) {
    const [range, stride] = [ranges[axis] ?? [], layout.strides[axis]];
    if (typeof range === "number") {
      if (!Number.isInteger(range) || range < -extent || range >= extent) {
        throw new ArgumentError(`index ${range} is out of range for an axis of ${extent}`);
      }
      first += ((range + extent) % extent) * stride;
      continue;
    }
    const [start, count, step] = clamped(range, extent);
    first += start * stride;
    shape.push(count);
    strides.push(stride * step);
  }
  return { shape, strides, first: shape.includes(0) ? layout.first : first };
}

/** A Python slice as its first index, its count and its step. @param {unknown} range @param {number} extent */
function clamped(range, extent) {
  if (
    !Array.isArray(range) ||
    range.length > 3 ||
    range[2] === 0 ||
    !range.every((end) => Number.isInteger(end ?? 0))
  ) {
    throw new ArgumentError(
      "a range is an index, null, or [start, stop, step] in whole numbers with a step that is not 0",
    );
  }
  const step = range[2] ?? 1;
  const [low, high] = step > 0 ? [0, extent] : [-1, extent - 1];
  const [start, stop] = (step > 0 ? [low, high] : [high, low]).map((open, place) => {
    const end = range[place];
    return end == null ? open : Math.min(Math.max(end < 0 ? end + extent : end, low), high);
  });
  return [start, Math.max(Math.ceil((stop - start) / step), 0), step];
}
