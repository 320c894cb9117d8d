// The manifest's expressions over sizes and scalars: shapes, defaults, asserts, guards and grids.
// Truth values are 0 and 1. Sums and products do not wrap, so that a count too large for a device is seen to be.

import { FORMATS, rounded } from "./dtypes.js";

/** @import { Expression, Known } from "./manifest.js" */

/** The limit on a dimension, and on the rows of one pass. */
export const LARGEST_SIZE = 2 ** 31 - 2 ** 20;

/** @typedef {(...operands: number[]) => number} Operation */

/** @type {Operation} */
const floorDivide = (a, b) => (b ? Math.floor(a / b) : 0);
/** @type {Operation} */
const modulo = (a, b) => (b ? a - Math.floor(a / b) * b : 0);

/** @param {"i32" | "i8" | "u8"} dtype @returns {Operation} */
function saturate(dtype) {
  const [low, high] = FORMATS[dtype].range ?? [];
  return (x) => Math.min(Math.max(Math.trunc(x) || 0, Number(low)), Number(high));
}

/** By its series in x · (2x²)ⁿ / (2n + 1)!!, whose terms all have one sign. @type {Operation} */
function erf(x) {
  if (Math.abs(x) > 6) return Math.sign(x);
  let total = x;
  for (let n = 1, term = x; n < 200; n++) total += term *= (2 * x * x) / (2 * n + 1);
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * total;
}

/** @type {Record<string, Operation>} */
export const OPERATIONS = {
  inf: () => Infinity,
  nan: () => NaN,
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  fma: (a, b, c) => a * b + c,
  neg: (a) => -a,
  div: (a, b) => a / b,
  quick_div: (a, b) => a / b,
  floordiv: floorDivide,
  quot: floorDivide,
  mod: modulo,
  rem: modulo,
  pow: Math.pow,
  min: Math.min,
  max: Math.max,
  shl: (a, b) => a * 2 ** b,
  shr: (a, b) => Math.floor(a / 2 ** b),
  and: (a, b) => a & b,
  or: (a, b) => a | b,
  xor: (a, b) => a ^ b,
  not: (a) => +!a,
  lt: (a, b) => +(a < b),
  le: (a, b) => +(a <= b),
  eq: (a, b) => +(a === b),
  select: (condition, a, b) => (condition ? a : b),
  abs: Math.abs,
  floor: Math.floor,
  round: (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x)),
  round32: Math.fround,
  exp: Math.exp,
  exp2: (x) => 2 ** x,
  log: Math.log,
  log2: Math.log2,
  sqrt: Math.sqrt,
  rsqrt: (x) => 1 / Math.sqrt(x),
  tanh: Math.tanh,
  sigmoid: (x) => 1 / (1 + Math.exp(-x)),
  erf,
  sin: Math.sin,
  cos: Math.cos,
  f64: (x) => x,
  f32: (x) => x,
  f16: (x) => rounded(x, "f16"),
  bf16: (x) => rounded(x, "bf16"),
  i32: saturate("i32"),
  i8: saturate("i8"),
  u8: saturate("u8"),
};

/** @param {Expression} expression @param {Known} known @returns {number} */
export function evaluate(expression, known) {
  if (typeof expression === "string") return Number(known.get(expression));
  if (!Array.isArray(expression)) return Number(expression);
  const [op, ...operands] = expression;
  return OPERATIONS[op](...operands.map((operand) => evaluate(operand, known)));
}

/** The names in these expressions that have no value yet. @param {Expression[]} roots @param {Known} known */
export function unknownsIn(roots, known) {
  /** @type {Set<string>} */
  const found = new Set();
  const pending = [...roots];
  for (const one of pending) {
    if (Array.isArray(one)) pending.push(...one.slice(1));
    else if (typeof one === "string" && !known.has(one)) found.add(one);
  }
  return [...found];
}

/**
 * Adds to `known` the dimensions that the extents of tensors give. The caller checks that every equation then holds.
 * A bare name binds first. An expression with one unknown, such as `P + 1`, then gives the least value that fits.
 * @param {[Expression, number][]} equations @param {Known} known @param {string[]} dimensions
 */
export function solve(equations, known, dimensions) {
  for (const [extent, actual] of equations) {
    if (typeof extent === "string" && dimensions.includes(extent) && !known.has(extent)) known.set(extent, actual);
  }
  for (let before = -1; before < known.size;) {
    before = known.size;
    for (const [extent, actual] of equations) {
      const [name, ...others] = unknownsIn([extent], known);
      if (!others.length && dimensions.includes(name)) known.set(name, least(extent, name, actual, new Map(known)));
    }
  }
}

/** @param {Expression} extent @param {string} name @param {number} actual @param {Known} known */
function least(extent, name, actual, known) {
  const at = (/** @type {number} */ guess) => evaluate(extent, known.set(name, guess));
  const sign = at(LARGEST_SIZE) < at(1) ? -1 : 1;
  let [low, high] = [0, LARGEST_SIZE];
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (sign * at(middle) < sign * actual) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** @param {readonly number[]} factors */
export const product = (factors) => factors.reduce((a, b) => a * b, 1);

/** @param {number} value @param {number} step */
export const roundUp = (value, step) => Math.ceil(value / step) * step;

/** @param {number} value @param {number} step */
export const roundDown = (value, step) => Math.floor(value / step) * step;
