// The manifest's expressions over sizes and scalars: shapes, defaults, asserts, guards and grids.
// Truth values are 0 and 1. Sums and products do not wrap, so that a count too large for a device is seen to be.

import { FORMATS, rounded } from "./dtypes.js";
import { listed } from "./errors.js";

/** @import { Expression, Known } from "./manifest.js" */

/** The limit on a dimension, and on the rows of one pass. */
export const LARGEST_SIZE = 2 ** 31 - 2 ** 20;

/** @typedef {(...operands: any[]) => any} Operation */

/** @type {Operation} */
const floorDivide = (a, b) => (b ? Math.floor(a / b) : 0);
/** @type {Operation} */
const modulo = (a, b) => (b ? a - Math.floor(a / b) * b : 0);

/** @param {string} dtype @param {[number, number]} [range] @returns {Operation} */
function conversion(dtype, range) {
  return range ? (x) => Math.min(Math.max(Math.trunc(x) || 0, range[0]), range[1]) : (x) => rounded(x, dtype);
}

/** By its series in x · (2x²)ⁿ / (2n + 1)!!, whose terms all have one sign. @type {Operation} */
function erf(x) {
  if (Math.abs(x) > 6) return Math.sign(x);
  let total = x;
  for (let n = 1, term = x; n < 200; n++) total += term *= (2 * x * x) / (2 * n + 1);
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * total;
}

/** The first value from 0 up to `end` that comes again, or -1. @param {number[]} values @param {number} end */
function repeated(values, end) {
  const seen = new Set();
  return values.find((one) => seen.size === seen.add(one).size && one >= 0 && one < end) ?? -1;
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
  eq: (a, b) => +(Array.isArray(a) ? String(a) === String(b) : a === b),
  select: (condition, a, b) => (condition ? a : b),
  abs: Math.abs,
  floor: Math.floor,
  round: (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x)),
  round32: Math.fround,
  exp: Math.exp,
  exp2: (x) => 2 ** x,
  expm1: Math.expm1,
  log: Math.log,
  log1p: Math.log1p,
  log2: Math.log2,
  sqrt: Math.sqrt,
  rsqrt: (x) => 1 / Math.sqrt(x),
  tanh: Math.tanh,
  sigmoid: (x) => 1 / (1 + Math.exp(-x)),
  erf,
  sin: Math.sin,
  cos: Math.cos,
  ...Object.fromEntries(Object.entries(FORMATS).map(([dtype, { range }]) => [dtype, conversion(dtype, range)])),
  at: (items, key) => (Array.isArray(items) ? items.at(key) : items[key]),
  in: (key, table) => +Object.hasOwn(table, key),
  len: (axes) => axes.length,
  product: (axes) => product(axes),
  front: (axes, rest) => axes.slice(0, axes.length - rest),
  list: (...items) => items,
  append: (axes, ...items) => [...axes, ...items],
  repeated,
  commas: (count) => count.toLocaleString("en"),
  aside: (...notes) => (notes.some(Boolean) ? ` (${notes.filter(Boolean).join(", ")})` : ""),
  f64: (x) => x,
  f32: (x) => x, // the working type: only `round32` rounds to it
};

/** @param {Expression} expression @param {Known} known @returns {any} */
export function evaluate(expression, known) {
  if (typeof expression === "string") return known.get(expression);
  if (!Array.isArray(expression)) return typeof expression === "boolean" ? +expression : expression;
  const [op, ...operands] = expression;
  if (op === "has") return +known.has(String(operands[0]));
  if (op === "text") {
    const parts = operands.map((part, at) => (at % 2 ? evaluate(part, known) : part));
    return parts.map((part) => (Array.isArray(part) ? listed(part) : part)).join("");
  }
  if (op !== "let") return OPERATIONS[op](...operands.map((operand) => evaluate(operand, known)));
  const named = new Map(known);
  for (let at = 1; at < operands.length; at += 2) named.set(String(operands[at - 1]), evaluate(operands[at], named));
  return evaluate(operands[operands.length - 1], named);
}

/** @param {readonly number[]} factors */
export const product = (factors) => factors.reduce((a, b) => a * b, 1);

/** @param {number} value @param {number} step */
export const roundUp = (value, step) => Math.ceil(value / step) * step;

/** @param {number} value @param {number} step */
export const roundDown = (value, step) => Math.floor(value / step) * step;
