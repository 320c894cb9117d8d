// Fetches and compiles each shader on its first use.

import { BackendError, messageOf } from "./errors.js";

/** @import { Dispatch } from "./manifest.js" */
/** @import { Outcome, Queue } from "./queue.js" */

/** @typedef {{ pipeline: GPUComputePipeline, layout: GPUBindGroupLayout }} Compiled */

/** @param {URL | string} url @param {string} what */
export async function fetchFile(url, what) {
  const response = await fetch(url).catch((error) => {
    throw new BackendError(`${what} could not be fetched from ${url}: ${messageOf(error)}`);
  });
  if (!response.ok) throw new BackendError(`${what} could not be fetched from ${url}: HTTP ${response.status}`);
  return response;
}

export class Pipelines {
  /** @type {Map<string, Compiled>} */
  #compiled = new Map();
  /** @type {Map<string, Outcome>} */
  #compiling = new Map();

  /** @param {Queue} queue @param {Record<string, () => URL>} urls Where each shader of the manifest is. */
  constructor(queue, urls) {
    this.queue = queue;
    this.urls = urls;
    const { features, adapterInfo } = queue.device;
    /** The least size that a subgroup can have, or 0. */
    this.subgroup = features.has("subgroups") ? (adapterInfo?.subgroupMinSize ?? 4) : 0;
  }

  /** The form of a shader that suits the device. All its forms give the same bits. @param {Dispatch} dispatch */
  fileOf(dispatch) {
    return (dispatch.forms.findLast((form) => form.subgroup <= this.subgroup) ?? dispatch.forms[0]).file;
  }

  /** @param {Dispatch} dispatch */
  get(dispatch) {
    return /** @type {Compiled} */ (this.#compiled.get(this.fileOf(dispatch)));
  }

  /**
   * Null if `get` will work already. A failure is not kept, so the next call tries again.
   * @param {Dispatch} dispatch
   */
  request(dispatch) {
    const file = this.fileOf(dispatch);
    if (this.#compiled.has(file)) return null;
    const outcome =
      this.#compiling.get(file) ??
      this.#compile(file, dispatch)
        .catch((error) => (error instanceof BackendError ? error : new BackendError(`${file}: ${messageOf(error)}`)))
        .finally(() => this.#compiling.delete(file));
    this.#compiling.set(file, outcome);
    return outcome;
  }

  /** @param {string} file @param {Dispatch} dispatch @returns {Outcome} */
  async #compile(file, dispatch) {
    if (!this.urls[file]) throw new BackendError(`deg.js and manifest.json come from different builds: ${file} is new`);
    const code = await (await fetchFile(this.urls[file](), "a shader")).text();
    const { device } = this.queue;
    /** @type {GPUBufferBindingType[]} */
    const types = dispatch.bindings.map((binding) => (binding.writable ? "storage" : "read-only-storage"));
    types.unshift("uniform");
    const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    /** @type {Promise<unknown>} */
    let finished = Promise.resolve();
    const error = await this.queue.attempt(`compiling ${file}`, () => {
      const layout = device.createBindGroupLayout({ entries });
      const building = device.createComputePipelineAsync({
        label: dispatch.kernel,
        layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
        compute: { module: device.createShaderModule({ label: file, code }), entryPoint: "main" },
      });
      finished = building.then((pipeline) => void this.#compiled.set(file, { pipeline, layout }), messageOf);
    });
    const refusal = await finished;
    return error ?? (refusal ? new BackendError(`compiling ${file} failed: ${refusal}`) : null);
  }
}
