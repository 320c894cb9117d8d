// What `load` gives: the kernels of one build, on one device. api.d.ts documents it.

import { Batch, Graph } from "./batch.js";
import { bytesOf, usualType } from "./dtypes.js";
import { ArgumentError, BackendError, messageOf, shown } from "./errors.js";
import { product } from "./expression.js";
import { Kernel } from "./kernel.js";
import { dense } from "./layout.js";
import { Pool, clear, upload } from "./memory.js";
import { pack } from "./packed.js";
import { Pipelines, fetchFile } from "./pipelines.js";
import { Queue } from "./queue.js";
import { Scopes } from "./scope.js";
import { Tensor } from "./tensor.js";

/** @import { Data, DType, Library, LoadOptions } from "./api.js" */
/** @import { Item } from "./batch.js" */
/** @import { Manifest } from "./manifest.js" */

/** The versions of manifest.json that this module reads. */
const VERSIONS = [1, 2];

/** What the tensors, kernels and graphs of one library share. */
export class Context {
  /** @type {Batch | null} */
  #recording = null;
  scopes = new Scopes();

  /** @param {GPUDevice} device @param {Manifest} manifest @param {Record<string, () => URL>} shaders */
  constructor(device, manifest, shaders) {
    this.manifest = manifest;
    this.queue = new Queue(device);
    this.pool = new Pool(this.queue);
    this.pipelines = new Pipelines(this.queue, shaders);
  }

  /** @param {string} what */
  ensureEager(what) {
    this.queue.ensureAlive();
    if (this.#recording) throw new BackendError(`you cannot ${what} inside record(); move that out`);
  }

  /**
   * Runs or records the dispatches that `build` gives.
   * @param {string} label @param {(batch: Batch) => Item[]} build
   * @param {Tensor[]} [fresh] The new tensors that they fill.
   * @param {Tensor[]} [replaced] The others that they fill, without reading any part of their memory.
   */
  perform(label, build, fresh = [], replaced = []) {
    const batch = this.#recording ?? new Batch(this, label);
    try {
      batch.add(() => build(batch), replaced);
      if (batch !== this.#recording) batch.run(batch.prepare());
      else for (const { storage } of fresh) storage.unwritten = batch.writes(storage);
    } catch (error) {
      for (const tensor of fresh) tensor.free();
      throw error;
    } finally {
      if (batch !== this.#recording) batch.release();
    }
  }

  /** @template Result @param {() => Result} calls */
  record(calls) {
    this.ensureEager("record a graph");
    const batch = (this.#recording = new Batch(this, "a graph"));
    try {
      const result = calls();
      if (result instanceof Promise) throw new ArgumentError("record() takes a function that is not async");
      return new Graph(batch, result);
    } catch (error) {
      batch.release();
      throw error;
    } finally {
      this.#recording = null;
    }
  }

  /** @param {Data | GPUBuffer} data @param {readonly number[]} shape @param {DType} [dtype] */
  tensor(data, shape, dtype = usualType(data), byteOffset = 0) {
    if (data instanceof GPUBuffer) return Tensor.wrap(this, data, shape, dtype, byteOffset);
    const bytes = bytesOf(data, dtype, product(dense(shape).shape));
    const tensor = Tensor.empty(this, shape, dtype);
    upload(this.queue, tensor.storage, 0, bytes);
    return this.scopes.own(tensor);
  }

  /** @param {readonly number[]} shape @param {DType} [dtype] */
  zeros(shape, dtype = "f32") {
    const tensor = Tensor.empty(this, shape, dtype);
    clear(this.queue, tensor.storage);
    return this.scopes.own(tensor);
  }
}

/**
 * @param {URL} manifestUrl @param {Record<string, () => URL>} shaders @param {LoadOptions} [options]
 * @returns {Promise<Library<Record<string, Function>>>}
 */
export async function open(manifestUrl, shaders, options = {}) {
  const [manifest, device] = await Promise.all([readManifest(manifestUrl), deviceFor(options)]);
  const [{ target }, offered] = [manifest, device.limits.maxComputeWorkgroupStorageSize];
  if (target && target.sharedBytes > offered) {
    const need = `this build is for ${target.name}, and needs a maxComputeWorkgroupStorageSize of ${target.sharedBytes}`;
    const mend = `${options.device ? "request a device with that limit, or " : ""}build it with no --target`;
    throw new BackendError(`${need}, but the device has ${offered}; ${mend}`);
  }
  const context = new Context(device, manifest, shaders);
  const ops = Object.entries(manifest.kernels).map(([name, signature]) => {
    const kernel = new Kernel(context, name, signature);
    return [name, (/** @type {unknown[]} */ ...args) => kernel.call(args)];
  });
  return /** @type {Library<Record<string, Function>>} */ ({
    device,
    ops: Object.freeze(Object.fromEntries(ops)),
    tensor: context.tensor.bind(context),
    zeros: context.zeros.bind(context),
    packed: (bytes, shape, format) => pack(context, bytes, shape, format),
    record: (calls) => context.record(calls),
    scope: (calls) => context.scopes.run(calls),
    flush: () => context.queue.flush(),
    synchronize: () => context.queue.synchronize(),
    trim: () => context.pool.trim(),
  });
}

/** @param {URL} url @returns {Promise<Manifest>} */
async function readManifest(url) {
  const manifest = await (await fetchFile(url, "manifest.json")).json().catch((error) => {
    throw new BackendError(`${url} is not a manifest: ${messageOf(error)}`);
  });
  if (!VERSIONS.includes(manifest?.version) || manifest.backend !== "wgsl") {
    const found = `manifest.json is version ${manifest?.version} for ${manifest?.backend}`;
    throw new BackendError(`${found}, and this deg.js reads version 1 or 2 for wgsl; run deg-compile again`);
  }
  if (!Object.values(manifest.kernels ?? [null]).every((one) => one?.checks)) {
    throw new BackendError("manifest.json is damaged, or older than this deg.js; run deg-compile again");
  }
  return manifest;
}

/** @param {LoadOptions} options */
async function deviceFor(options) {
  if (!globalThis.navigator?.gpu) {
    const why =
      globalThis.isSecureContext === false ? "it needs a page on HTTPS or localhost" : "this browser lacks it";
    throw new BackendError(`WebGPU is not available: ${why}`);
  }
  const { device } = options;
  if (options instanceof GPUDevice || (device !== undefined && !(device instanceof GPUDevice))) {
    throw new ArgumentError(`load takes { device } with a GPUDevice, and was given ${shown(device ?? options)}`);
  }
  if (device) return device;
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new BackendError("WebGPU is not available: the browser offers no adapter for this GPU");
  const { maxBufferSize, maxStorageBufferBindingSize, maxComputeWorkgroupStorageSize } = adapter.limits;
  const request = adapter.requestDevice({
    requiredFeatures: adapter.features.has("subgroups") ? ["subgroups"] : [],
    requiredLimits: { maxBufferSize, maxStorageBufferBindingSize, maxComputeWorkgroupStorageSize },
  });
  return request.catch((error) => {
    throw new BackendError(`WebGPU could not open a device: ${messageOf(error)}`);
  });
}
