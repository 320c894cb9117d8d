// A list of dispatches with all that they need. An eager call is a batch that runs once; a graph keeps its batch.

import { ArgumentError, BackendError } from "./errors.js";
import { roundUp } from "./expression.js";
import { ensure, firstError } from "./queue.js";

/** @import { Context } from "./library.js" */
/** @import { Dispatch } from "./manifest.js" */
/** @import { Storage } from "./memory.js" */
/** @import { Outcome } from "./queue.js" */
/** @import { Tensor } from "./tensor.js" */

/** @typedef {{ storage: Storage, offset: number, size: number }} Range */
/** @typedef {{ dispatch: Dispatch, groups: number, uniform: Int32Array, ranges: Range[] }} Item */

export class Batch {
  /** @type {Item[]} */
  #items = [];
  /** @type {Set<Storage>} */
  #held = new Set();
  /** @type {Set<Storage>} */
  #written = new Set();
  /** @type {Set<Storage>} What it fills before any use, so that the earlier contents do not matter. */
  #replaced = new Set();
  /** @type {Storage[]} Scratch that earlier calls have finished with. */
  #spare = [];
  /** @type {Storage[]} */
  #borrowed = [];
  /** @type {GPUBindGroup[]} */
  #groups = [];

  /** @param {Context} context @param {string} label */
  constructor(context, label) {
    this.context = context;
    this.label = label;
  }

  /** Storage for the use of one call. @param {number} bytes */
  scratch(bytes) {
    const place = this.#spare.findIndex((storage) => storage.buffer.size >= roundUp(bytes, 16));
    const storage = place < 0 ? this.context.pool.take(bytes) : this.#spare.splice(place, 1)[0];
    this.#held.add(storage);
    this.#borrowed.push(storage);
    return storage;
  }

  /**
   * Adds the dispatches that `build` gives, or none if it throws.
   * @param {() => Item[]} build @param {Tensor[]} replaced
   */
  add(build, replaced) {
    try {
      const items = build();
      for (const { storage, byteLength } of replaced) {
        if (byteLength === storage.length && !this.#held.has(storage)) this.#replaced.add(storage);
      }
      for (const item of items) {
        this.#items.push(item);
        for (const [place, { storage }] of item.ranges.entries()) {
          if (!this.#held.has(storage)) this.#held.add(storage.hold());
          if (item.dispatch.bindings[place].writable) this.#written.add(storage);
        }
      }
    } finally {
      this.#spare.push(...this.#borrowed.splice(0));
    }
  }

  /** Makes the pipelines, uniforms and bind groups, after the last `add`. @returns {Outcome} */
  prepare() {
    const { queue, pool, pipelines } = this.context;
    const { device } = queue;
    const longest = this.#items.reduce((most, item) => Math.max(most, item.uniform.byteLength), 1);
    const stride = roundUp(longest, device.limits.minUniformBufferOffsetAlignment);
    const table = new Int32Array((this.#items.length * stride) / 4);
    const uniforms = pool.take(table.byteLength, GPUBufferUsage.UNIFORM);
    this.#held.add(uniforms);
    const compiling = this.#items.flatMap((item) => pipelines.request(item.dispatch) ?? []);
    const bind = () => {
      this.#groups = this.#items.map(({ dispatch, uniform, ranges }, place) => {
        table.set(uniform, (place * stride) / 4);
        const own = { storage: uniforms, offset: place * stride, size: stride };
        const entries = [own, ...ranges].map(({ storage: { buffer }, offset, size }, binding) => {
          return { binding, resource: { buffer, offset, size } };
        });
        return device.createBindGroup({ layout: pipelines.get(dispatch).layout, entries });
      });
      device.queue.writeBuffer(uniforms.buffer, 0, table);
    };
    return queue.enqueue(this.label, bind, compiling.length ? firstError(compiling) : null);
  }

  /** @param {GPUCommandEncoder} encoder */
  encode(encoder) {
    const { queue, pipelines } = this.context;
    const pass = encoder.beginComputePass({ label: this.label });
    for (const [place, { dispatch, groups }] of this.#items.entries()) {
      const height = Math.ceil(groups / queue.device.limits.maxComputeWorkgroupsPerDimension);
      pass.setPipeline(pipelines.get(dispatch).pipeline);
      pass.setBindGroup(0, this.#groups[place]);
      pass.dispatchWorkgroups(Math.ceil(groups / height), height);
    }
    pass.end();
  }

  /** @param {Outcome} prepared */
  run(prepared) {
    const { queue } = this.context;
    const ran = queue.enqueue(this.label, () => queue.submit((encoder) => this.encode(encoder)));
    this.mark(prepared, ran);
  }

  /** Passes these outcomes, and those of its inputs, to what it writes. @param {Outcome[]} outcomes */
  mark(...outcomes) {
    const held = [...this.#held];
    const earlier = held.map((storage) => (this.#replaced.has(storage) ? storage.created : storage.outcome));
    const outcome = firstError([...earlier, ...outcomes]);
    const inputsExist = held.every((storage) => !storage.unwritten || this.#written.has(storage));
    for (const storage of this.#written) Object.assign(storage, { outcome, unwritten: !inputsExist });
  }

  /** @param {Storage} storage */
  writes(storage) {
    return this.#written.has(storage);
  }

  release() {
    for (const storage of this.#held) storage.release();
    this.#held.clear();
  }
}

/** @template Result */
export class Graph {
  /** @type {Batch | null} */
  #batch;
  #prepared;
  #isReady = false;

  /** @param {Batch} batch @param {Result} result */
  constructor(batch, result) {
    this.#batch = batch;
    this.#prepared = batch.prepare();
    this.result = result;
  }

  async ready() {
    await ensure(this.#prepared);
    this.#isReady = true;
  }

  replay() {
    this.#live().run(this.#prepared);
  }

  /** @param {GPUCommandEncoder} encoder */
  encode(encoder) {
    const batch = this.#live();
    if (!(encoder instanceof GPUCommandEncoder)) throw new ArgumentError("graph.encode takes a GPUCommandEncoder");
    if (!this.#isReady)
      throw new BackendError("`await graph.ready()` before graph.encode, so that its shaders compile");
    if (batch.context.queue.busy) {
      throw new BackendError("`await deg.flush()` before graph.encode: earlier calls are waiting for their shaders");
    }
    batch.encode(encoder);
    batch.mark();
  }

  free() {
    this.#batch?.release();
    this.#batch = null;
  }

  #live() {
    if (!this.#batch) throw new ArgumentError("this graph has been freed");
    this.#batch.context.ensureEager("replay a graph");
    return this.#batch;
  }
}
