// Tensors and their views. api.d.ts documents the public methods.

import { copyItems } from "./dispatch.js";
import { bytesOf, formatOf } from "./dtypes.js";
import { ArgumentError, listed } from "./errors.js";
import { product } from "./expression.js";
import { boundsOf, dense, isDense, permuted, reshaped, sliced } from "./layout.js";
import { Storage, download, ensureUsage, upload } from "./memory.js";

/** @import { Data, DType, Range } from "./api.js" */
/** @import { Layout } from "./layout.js" */
/** @import { Context } from "./library.js" */

export class Tensor {
  /** @param {Context} context @param {Storage} storage @param {DType} dtype @param {Layout} layout */
  constructor(context, storage, dtype, layout) {
    this.context = context;
    this.storage = storage;
    this.dtype = dtype;
    this.layout = layout;
    this.shape = Object.freeze(layout.shape);
    this.strides = Object.freeze(layout.strides);
    this.itemBytes = formatOf(dtype).size;
    this.byteOffset = layout.first * this.itemBytes;
    this.byteLength = product(layout.shape) * this.itemBytes;
    storage.length ??= this.byteLength;
  }

  /**
   * A dense tensor whose contents are undefined.
   * @param {Context} context @param {readonly number[]} shape @param {DType} dtype
   * @param {(bytes: number) => Storage} [allocate]
   */
  static empty(context, shape, dtype, allocate = (bytes) => context.pool.take(bytes)) {
    const layout = dense(shape);
    return new Tensor(context, allocate(product(shape) * formatOf(dtype).size), dtype, layout);
  }

  /** @param {Context} context @param {GPUBuffer} buffer @param {readonly number[]} shape @param {DType} dtype */
  static wrap(context, buffer, shape, dtype, byteOffset = 0) {
    const { size } = formatOf(dtype);
    if (!Number.isInteger(byteOffset / size) || byteOffset < 0) {
      throw new ArgumentError(`the byte offset of an ${dtype} tensor is a multiple of ${size}, not ${byteOffset}`);
    }
    const tensor = new Tensor(context, new Storage(buffer), dtype, dense(shape, byteOffset / size));
    ensureUsage(tensor.storage, "STORAGE", "wrapped");
    const needed = 4 * Math.ceil((byteOffset + tensor.byteLength) / 4);
    if (needed > buffer.size) {
      throw new ArgumentError(
        `${dtype}${listed(shape)} needs a buffer of ${needed} bytes, and this has ${buffer.size}`,
      );
    }
    return tensor;
  }

  get buffer() {
    return this.live("the tensor").storage.buffer;
  }

  /** Its lowest byte, and the one after its highest. */
  get byteBounds() {
    return boundsOf(this.layout).map((element) => element * this.itemBytes);
  }

  /** @param {string} what */
  live(what) {
    if (this.storage.freed) throw new ArgumentError(`${what} has been freed`);
    return this;
  }

  async read() {
    return formatOf(this.dtype).decode(await this.readBytes());
  }

  /** @returns {Promise<ArrayBuffer>} */
  async readBytes() {
    const { context, storage } = this.live("the tensor to read");
    context.ensureEager("read a tensor");
    if (storage.unwritten) throw new ArgumentError("this tensor comes from a graph that has not been replayed yet");
    if (isDense(this.layout)) {
      ensureUsage(storage, "COPY_SRC", "read");
      return download(context.queue, storage, this.byteOffset, this.byteLength);
    }
    const twin = this.copy();
    const bytes = twin.readBytes();
    twin.free();
    return bytes;
  }

  /** @param {Data} data */
  write(data) {
    this.live("the tensor to write").context.ensureEager("write a tensor");
    const { context, storage } = this;
    const bytes = bytesOf(data, this.dtype, product(this.shape));
    if (isDense(this.layout) && this.byteOffset % 4 === 0 && bytes.length % 4 === 0) {
      ensureUsage(storage, "COPY_DST", "written");
      upload(context.queue, storage, this.byteOffset, bytes);
    } else {
      const twin = Tensor.empty(context, this.shape, this.dtype);
      upload(context.queue, twin.storage, 0, bytes);
      try {
        context.perform("write", () => copyItems(context, twin, this), [], [this]);
      } finally {
        twin.free();
      }
    }
  }

  copy() {
    const { context } = this.live("the tensor to copy");
    const twin = Tensor.empty(context, this.shape, this.dtype);
    context.perform("copy", () => copyItems(context, this, twin), [twin]);
    return context.scopes.own(twin);
  }

  /** @param {readonly number[]} shape */
  reshape(shape) {
    return this.#view(reshaped(this.layout, shape));
  }

  /** @param {Range[]} ranges */
  slice(...ranges) {
    return this.#view(sliced(this.layout, ranges));
  }

  /** @param {readonly number[]} [axes] */
  transpose(axes) {
    return this.#view(permuted(this.layout, axes));
  }

  free() {
    this.storage.free();
  }

  /** @param {Layout} layout */
  #view(layout) {
    return new Tensor(this.context, this.live("the tensor").storage, this.dtype, layout);
  }
}
