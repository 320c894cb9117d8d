// The types of tensors: how each is stored, and how JavaScript's numbers become it and come back.

import { ArgumentError, shown } from "./errors.js";

/** @import { DType, Values } from "./api.js" */

/**
 * @typedef {object} Format
 * @property {number} size The bytes of one element.
 * @property {[number, number]} [range] Of an integer type.
 * @property {string[]} arrays The typed arrays that are taken as this type if none is named.
 * @property {(values: ArrayLike<number>) => ArrayBufferView} encode
 * @property {(bytes: ArrayBuffer) => Values[DType]} decode
 */

/** @param {ArrayLike<number>} values */
function toBfloat16(values) {
  const words = new Uint32Array(new Float32Array(values).buffer);
  const isNan = (/** @type {number} */ word) => (word & 0x7fffffff) > 0x7f800000;
  return new Uint16Array(words.map((word) => (isNan(word) ? 0x7fc0 : (word + 0x7fff + ((word >>> 16) & 1)) >>> 16)));
}

/**
 * @param {any} Typed The typed array that holds them.
 * @param {number} low @param {number} high @param {string[]} arrays @returns {Format}
 */
function integers(Typed, low, high, arrays = []) {
  const view = (/** @type {ArrayLike<number> | ArrayBuffer} */ data) => new Typed(data);
  return { size: Typed.BYTES_PER_ELEMENT, arrays, range: [low, high], encode: view, decode: view };
}

/**
 * A float of one byte. The codes after that of its largest finite value are `beyond`, and then NaN.
 * @param {number} fraction Its bits. @param {number} bias @param {number} last The largest value's code.
 * @param {number} beyond @returns {Format}
 */
function fp8(fraction, bias, last, beyond) {
  const steps = 2 ** fraction;
  const sizes = Array.from({ length: 128 }, (_, code) => {
    if (code > last) return code === last + 1 ? beyond : NaN;
    return (code < steps ? code : steps + (code % steps)) * 2 ** (Math.max(code >> fraction, 1) - bias - fraction);
  });
  const nearest = (/** @type {number} */ size) => {
    const exponent = Math.max(Math.floor(Math.log2(size)), 1 - bias);
    const count = size * 2 ** (fraction - exponent);
    return (exponent + bias - 1) * steps + (count % 1 === 0.5 ? 2 * Math.round(count / 2) : Math.round(count));
  };
  const codeOf = (/** @type {number} */ x) =>
    Number.isNaN(x) ? 127 : nearest(Math.min(Math.abs(x), sizes[last])) + (x < 0 || Object.is(x, -0) ? 128 : 0);
  return {
    size: 1,
    arrays: [],
    encode: (values) => Uint8Array.from(values, codeOf),
    decode: (bytes) => Float32Array.from(new Uint8Array(bytes), (code) => (code & 128 ? -1 : 1) * sizes[code & 127]),
  };
}

/** @type {Record<DType, Format>} */
export const FORMATS = {
  f32: {
    size: 4,
    arrays: ["Float32Array", "Float64Array"],
    encode: (values) => (values instanceof Float32Array ? values : new Float32Array(values)),
    decode: (bytes) => new Float32Array(bytes),
  },
  f16: {
    size: 2,
    arrays: ["Float16Array"],
    encode: (values) => new Float16Array(values),
    decode: (bytes) => new Float32Array(new Float16Array(bytes)),
  },
  bf16: {
    size: 2,
    arrays: [],
    encode: toBfloat16,
    decode: (bytes) => new Float32Array(new Uint32Array(new Uint16Array(bytes)).map((half) => half << 16).buffer),
  },
  e4m3: fp8(3, 7, 126, NaN),
  e5m2: fp8(2, 15, 123, Infinity),
  i32: integers(Int32Array, -(2 ** 31), 2 ** 31 - 1, [
    ...["Int16Array", "Int32Array", "BigInt64Array"],
    ...["Uint16Array", "Uint32Array", "BigUint64Array"],
  ]),
  u32: integers(Uint32Array, 0, 2 ** 32 - 1),
  i16: integers(Int16Array, -(2 ** 15), 2 ** 15 - 1),
  u16: integers(Uint16Array, 0, 2 ** 16 - 1),
  i8: integers(Int8Array, -128, 127, ["Int8Array"]),
  u8: integers(Uint8Array, 0, 255, ["Uint8Array", "Uint8ClampedArray"]),
  bool: integers(Uint8Array, 0, 1),
};

/** @param {string} dtype */
export function formatOf(dtype) {
  if (Object.hasOwn(FORMATS, dtype)) return FORMATS[/** @type {DType} */ (dtype)];
  throw new ArgumentError(`a dtype is one of ${Object.keys(FORMATS).join(", ")}, not ${shown(dtype)}`);
}

/** The type for data that comes without one. A subclass has its base's tag. @param {any} data */
export function usualType(data) {
  if (Array.isArray(data) && typeof data[0] === "bigint") return "i32";
  const found = Object.entries(FORMATS).find(([, { arrays }]) => arrays.includes(data?.[Symbol.toStringTag]));
  return /** @type {DType} */ (found?.[0] ?? "f32");
}

/** The number that a tensor of this type holds for `value`. @param {number} value @param {string} dtype */
export function rounded(value, dtype) {
  const { encode, decode } = formatOf(dtype);
  return decode(/** @type {ArrayBuffer} */ (encode([value]).buffer))[0];
}

/**
 * The bytes of `count` elements. Numbers are converted; some data is taken as bits, as `Data` in api.d.ts says.
 * @param {unknown} data @param {DType} dtype @param {number} count
 */
export function bytesOf(data, dtype, count) {
  const { size, range, encode } = formatOf(dtype);
  const isWords = (data instanceof Uint16Array && size === 2) || (data instanceof Uint32Array && size === 4 && !!range);
  const isCodes = data instanceof Uint8Array && size === 1 && !range;
  const isBits = isWords || isCodes || data instanceof DataView;
  const view = data instanceof ArrayBuffer ? new Uint8Array(data) : isBits ? data : encode(numbersIn(data, dtype));
  if (view.byteLength !== count * size) {
    throw new ArgumentError(`the tensor has ${count} elements of ${dtype}, and the data has ${view.byteLength / size}`);
  }
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}

/** @param {unknown} data @param {DType} dtype @returns {ArrayLike<number>} */
function numbersIn(data, dtype) {
  if (!(Array.isArray(data) || ArrayBuffer.isView(data))) {
    throw new ArgumentError(`data is an array of numbers, a typed array of them or an ArrayBuffer, not ${shown(data)}`);
  }
  const values = /** @type {number[]} */ (data);
  const { range } = FORMATS[dtype];
  let hasBigInts = data instanceof BigInt64Array || data instanceof BigUint64Array;
  if (!range && !hasBigInts && !Array.isArray(data)) return values;
  for (const value of values) {
    hasBigInts ||= typeof value === "bigint";
    const number = typeof value === "boolean" || typeof value === "bigint" ? Number(value) : value;
    if (
      typeof number !== "number" ||
      (range && !(Number.isInteger(number) && number >= range[0] && number <= range[1]))
    ) {
      throw new ArgumentError(`the data holds ${shown(value)}, which is not a value of ${dtype}`);
    }
  }
  return hasBigInts ? Array.from(values, Number) : values;
}
