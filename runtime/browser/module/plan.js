// Follows a launch plan, as the Python runtime does: from a call's values to its dispatches.

import { BackendError } from "./errors.js";
import { LARGEST_SIZE, evaluate } from "./expression.js";

/** @import { Dispatch, Known, Step } from "./manifest.js" */

/**
 * @typedef {object} Launch
 * @property {Dispatch} dispatch
 * @property {number} groups
 * @property {Known} known The call's values, and the counters of the loops around it.
 */

/**
 * The dispatches of one call, in order. None is empty.
 * @param {Step[]} steps @param {Known} known @returns {Launch[]}
 */
export function launchesOf(steps, known) {
  return steps.flatMap((step) => {
    if ("branch" in step)
      return launchesOf(step.branch.find(({ guard }) => evaluate(guard, known))?.steps ?? [], known);
    if ("repeat" in step) {
      const counts = Array.from({ length: evaluate(step.count, known) }, (_, count) => count);
      return counts.flatMap((count) => launchesOf(step.steps, new Map(known).set(step.repeat, count)));
    }
    const groups = evaluate(step.groups, known);
    if (groups <= 0) return [];
    if (groups >= 2 ** 31 || step.counts.some((count) => evaluate(count, known) > LARGEST_SIZE)) {
      throw new BackendError(`${step.kernel} has more rows than the limit of ${LARGEST_SIZE}; split the call`);
    }
    return [{ dispatch: step, groups, known }];
  });
}

/**
 * The contents of a dispatch's uniform buffer: its range of workgroups, then its parameters.
 * @param {Launch} launch @param {Known} offsets The `x.offset` of each tensor.
 */
export function uniformOf({ dispatch, groups, known }, offsets) {
  const words = new Int32Array(4 * Math.ceil((2 + dispatch.parameters.length) / 4));
  const floats = new Float32Array(words.buffer);
  words[1] = groups;
  for (const [place, [name, type]] of dispatch.parameters.entries()) {
    (type === "f32" ? floats : words)[2 + place] = Number(offsets.get(name) ?? known.get(name));
  }
  return words;
}
