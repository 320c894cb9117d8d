// Device memory: pooled buffers, and the copies between them and the host.
// A buffer can be reused as soon as it is released, because its next user's work is queued after its last one's.

import { ArgumentError, BackendError, mebibytes } from "./errors.js";
import { roundDown, roundUp } from "./expression.js";
import { FINE, ensure, firstError } from "./queue.js";

/** @import { Outcome, Queue } from "./queue.js" */

const MOST_IDLE_BYTES = 2 ** 28;

/** A GPUBuffer, shared by a tensor, its views and the graphs that use them. */
export class Storage {
  #holders = 1;
  #onRelease;
  /** Whether its tensor has been freed. A graph may still hold it. */
  freed = false;
  /** Whether it is the output of a graph that has not run yet. */
  unwritten = false;
  /** @type {number | undefined} The bytes of the tensor that it was made for, of which any other is a view. */
  length;

  /** @param {GPUBuffer} buffer @param {Outcome} [created] @param {() => void} [onRelease] */
  constructor(buffer, created = FINE, onRelease) {
    this.buffer = buffer;
    this.created = created;
    /** Of the work that made its contents. */
    this.outcome = created;
    this.#onRelease = onRelease;
  }

  hold() {
    this.#holders++;
    return this;
  }

  /** Lets go of its tensor's hold, once. */
  free() {
    if (this.freed) return;
    this.freed = true;
    this.release();
  }

  release() {
    if (--this.#holders === 0) this.#onRelease?.();
  }
}

export class Pool {
  /** @type {Map<string, Storage[]>} Released storage, by usage and size. */
  #idle = new Map();
  #idleBytes = 0;
  /** @type {WeakSet<GPUBuffer>} */
  #failed = new WeakSet();

  /** @param {Queue} queue */
  constructor(queue) {
    this.queue = queue;
  }

  /** Storage whose contents are undefined. @param {number} bytes @param {GPUBufferUsageFlags} [kind] */
  take(bytes, kind = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC) {
    this.queue.ensureAlive();
    const limit = this.queue.device.limits.maxBufferSize;
    if (bytes > limit) {
      throw new BackendError(`a tensor of ${mebibytes(bytes)} is over the device's maxBufferSize, ${mebibytes(limit)}`);
    }
    // Sixteen sizes to each doubling: near sizes share buffers, and little is wasted.
    const size = Math.min(roundUp(bytes || 1, Math.max(2 ** Math.floor(Math.log2(bytes)) / 16, 256)), limit);
    const usage = kind | GPUBufferUsage.COPY_DST;
    const key = `${usage} ${size}`;
    let found = this.#idle.get(key)?.pop();
    if (found) this.#idleBytes -= size;
    const { buffer, created } = found ?? this.#create(size, usage);
    const storage = new Storage(buffer, created, () => this.#keep(key, storage));
    return storage;
  }

  /** Gives the idle buffers back to the device. */
  trim() {
    for (const storage of [...this.#idle.values()].flat()) this.#destroy(storage.buffer);
    this.#idle.clear();
    this.#idleBytes = 0;
  }

  /** @param {number} size @param {GPUBufferUsageFlags} usage */
  #create(size, usage) {
    /** @type {GPUBuffer[]} */
    const made = [];
    const created = this.queue.attempt(`allocating ${mebibytes(size)}`, () => {
      made.push(this.queue.device.createBuffer({ label: "deg", size, usage }));
    });
    created.then((error) => error && this.#failed.add(made[0]));
    return { buffer: made[0], created };
  }

  /** @param {string} key @param {Storage} storage */
  #keep(key, storage) {
    const { buffer } = storage;
    if (this.#failed.has(buffer) || this.#idleBytes + buffer.size > MOST_IDLE_BYTES) return this.#destroy(buffer);
    if (!this.#idle.has(key)) this.#idle.set(key, []);
    this.#idle.get(key)?.push(storage);
    this.#idleBytes += buffer.size;
  }

  /** @param {GPUBuffer} buffer */
  #destroy(buffer) {
    this.queue.enqueue("freeing a buffer", () => buffer.destroy());
  }
}

/** @param {Storage} storage @param {"STORAGE" | "COPY_SRC" | "COPY_DST"} usage @param {string} purpose */
export function ensureUsage(storage, usage, purpose) {
  if (!(storage.buffer.usage & GPUBufferUsage[usage])) {
    throw new ArgumentError(`to be ${purpose}, a GPUBuffer needs GPUBufferUsage.${usage}`);
  }
}

/** @param {Queue} queue @param {Storage} storage */
export function clear(queue, storage) {
  const cleared = queue.enqueue("zeros", () => queue.submit((encoder) => encoder.clearBuffer(storage.buffer)));
  storage.outcome = firstError([storage.created, cleared]);
}

/**
 * Up to three bytes after the data become zero.
 * @param {Queue} queue @param {Storage} storage @param {number} offset A multiple of 4. @param {Uint8Array} bytes
 */
export function upload(queue, storage, offset, bytes) {
  let data = bytes;
  // The caller may change its array before deferred work runs.
  if (queue.busy || bytes.length % 4) (data = new Uint8Array(roundUp(bytes.length, 4))).set(bytes);
  const written = queue.enqueue("write", () => queue.device.queue.writeBuffer(storage.buffer, offset, data));
  storage.outcome = firstError([bytes.length === storage.length ? storage.created : storage.outcome, written]);
  storage.unwritten = false;
}

/**
 * The bytes as they are after the work queued so far.
 * @param {Queue} queue @param {Storage} storage @param {number} offset @param {number} length
 */
export async function download(queue, storage, offset, length) {
  const first = roundDown(offset, 4);
  const size = roundUp(offset + length, 4) - first;
  /** @type {GPUBuffer[]} */
  const made = [];
  const copied = queue.enqueue("read", () => {
    made.push(queue.device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST }));
    queue.submit((encoder) => encoder.copyBufferToBuffer(storage.buffer, first, made[0], 0, size));
  });
  try {
    await ensure(firstError([storage.outcome, copied]));
    await queue.finish("read", made[0].mapAsync(GPUMapMode.READ));
    return made[0].getMappedRange().slice(offset - first, offset - first + length);
  } finally {
    made[0]?.destroy();
  }
}
