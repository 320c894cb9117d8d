// Packed tensors: rows of a block format, laid out as the manifest says. api.d.ts documents the public methods.

import { formatOf } from "./dtypes.js";
import { ArgumentError, listed, shown } from "./errors.js";
import { product } from "./expression.js";
import { dense } from "./layout.js";

/** @import { Range } from "./api.js" */
/** @import { Context } from "./library.js" */
/** @import { BlockFormat, PackedRow } from "./manifest.js" */
/** @import { Tensor } from "./tensor.js" */

export class Packed {
  /** @param {Tensor} stored @param {string} format @param {number} width The values of a row. */
  constructor(stored, format, width) {
    this.stored = stored;
    this.format = format;
    this.width = width;
    this.shape = Object.freeze(stored.shape.with(-1, width));
    this.byteLength = stored.byteLength;
  }

  /** @param {Range[]} ranges */
  slice(...ranges) {
    if (ranges[this.shape.length - 1] != null) {
      throw new ArgumentError(`only the leading axes of a packed tensor can be sliced; this one is ${listed(this.shape)}`);
    }
    return new Packed(this.stored.slice(...ranges), this.format, this.width);
  }

  free() {
    this.stored.free();
  }
}

/** @param {Context} context @param {unknown} data @param {readonly number[]} shape @param {string} given */
export function pack(context, data, shape, given) {
  const { formats = {}, command } = context.manifest;
  const name = [given, String(given).toLowerCase()].find((one) => Object.hasOwn(formats, one));
  if (name === undefined) {
    const mend = `Add it to a kernel, with the name of its weights' type or tensor:\n  ${command} --add -k KERNEL --set W=`;
    const known = Object.keys(formats).join(", ") || "none";
    throw new ArgumentError(`this build lacks the format ${shown(given)}; it has ${known}. ${mend}${String(given)}`);
  }
  if (!(data instanceof Uint8Array || data instanceof DataView || data instanceof ArrayBuffer)) {
    throw new ArgumentError(`the bytes to pack are a Uint8Array, a DataView or an ArrayBuffer, not ${shown(data)}`);
  }
  const [format, width] = [formats[name], dense(shape).shape.at(-1) ?? NaN];
  const blocks = `blocks of ${name}, which take ${format.bytes} bytes for ${format.values} values`;
  if (width % format.values !== 0) throw new ArgumentError(`the rows of ${listed(shape)} are not whole ${blocks}`);
  const [count, rowBytes] = [product(shape.slice(0, -1)), (width / format.values) * format.bytes];
  if (data.byteLength !== count * rowBytes) {
    const found = `${data.byteLength}: ${Math.floor(data.byteLength / format.bytes)} blocks and ${data.byteLength % format.bytes} bytes`;
    throw new ArgumentError(`${listed(shape)} needs ${count * rowBytes} bytes of ${blocks}, and the data has ${found}`);
  }
  const bytes =
    data instanceof ArrayBuffer ? new Uint8Array(data) : new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  // No variant takes a width that is not listed, and the call says how to build one.
  const row = format.rows[width] ?? { dtype: "u8", length: rowBytes, planes: [] };
  const stored = row.planes.length ? laidOut(bytes, count, format, row) : bytes;
  const bits = new DataView(stored.buffer, stored.byteOffset, stored.byteLength);
  return new Packed(context.tensor(bits, shape.with(-1, row.length), row.dtype), name, width);
}

/** @param {Uint8Array} bytes @param {number} count @param {BlockFormat} format @param {PackedRow} row */
function laidOut(bytes, count, { spanBytes = 0, moves = [] }, { dtype, length, planes }) {
  const [from, to] = [bytes.length / count, length * formatOf(dtype).size];
  const result = new Uint8Array(count * to);
  for (const [plane, [start, size]] of planes.entries()) {
    const [ats, downs, masks, ups] = moves[plane];
    // Each move of a whole row, as its byte of the row, its byte of the blocks, and its three numbers.
    const table = [];
    for (let byte = 0; byte < size; byte++) {
      for (const [move, sources] of ats.entries()) {
        const place = byte % sources.length;
        const at = Math.floor(byte / sources.length) * spanBytes + sources[place];
        const mask = masks[move][place];
        if (mask && at < from) table.push(start + byte, at, downs[move][place], mask, ups[move][place]);
      }
    }
    const steps = Int32Array.from(table);
    for (let row = 0; row < count; row++) {
      const [source, target] = [bytes.subarray(row * from), result.subarray(row * to)];
      for (let n = 0; n < steps.length; n += 5) {
        target[steps[n]] |= ((source[steps[n + 1]] >> steps[n + 2]) & steps[n + 3]) << steps[n + 4];
      }
    }
  }
  return result;
}
