// One call of a kernel, from its arguments to its dispatches.
//
// Code built ahead of time takes dense tensors, all of them present. So an absent input is filled with its constant,
// an unwanted output goes to scratch, and any other view is staged through a dense copy.

import { Call, isTensor } from "./binding.js";
import { boundBytes, copyItems, itemsFor } from "./dispatch.js";
import { bytesOf, formatOf } from "./dtypes.js";
import { ArgumentError, DegError } from "./errors.js";
import { evaluate, product } from "./expression.js";
import { dense, isDense } from "./layout.js";
import { upload } from "./memory.js";
import { launchesOf } from "./plan.js";
import { Tensor } from "./tensor.js";
import { chooseVariant, isSameView } from "./variants.js";

/** @import { Batch } from "./batch.js" */
/** @import { Operand } from "./dispatch.js" */
/** @import { Context } from "./library.js" */
/** @import { Signature, TensorParameter, Variant } from "./manifest.js" */
/** @import { Launch } from "./plan.js" */

export class Kernel {
  /** @type {Map<string, { value: number, tensor: Tensor }>} What each absent input was last filled with. */
  #constants = new Map();

  /** @param {Context} context @param {string} name @param {Signature} signature */
  constructor(context, name, signature) {
    this.context = context;
    this.name = name;
    this.signature = signature;
  }

  /** @param {unknown[]} args */
  call(args) {
    try {
      return this.#call(args);
    } catch (error) {
      if (!(error instanceof DegError)) throw error;
      throw new /** @type {typeof DegError} */ (error.constructor)(`${this.name}: ${error.message}`);
    }
  }

  /** @param {unknown[]} args */
  #call(args) {
    this.context.queue.ensureAlive();
    const call = new Call(this.context, this.signature, args);
    try {
      return this.#run(call);
    } finally {
      for (const tensor of call.uploaded) tensor.free();
    }
  }

  /** @param {Call} call */
  #run(call) {
    const { context } = this;
    const variant = chooseVariant(context, this.name, call);
    for (const [name, dtype] of Object.entries(variant.types)) call.known.set(name, dtype);
    call.follow(variant.checks);
    const fresh = call.wanted.map((one) => Tensor.empty(context, ...call.formOf(one)));
    const tensors = new Map([
      ...call.given,
      ...call.wanted.map(({ name }, place) => /** @type {const} */ ([name, fresh[place]])),
    ]);
    const inputs = this.signature.parameters.filter(({ kind }) => kind !== "out");
    const read = new Set(inputs.map(({ name }) => call.given.get(name)?.storage));
    const replaced = [...call.given.values()].filter(({ storage }) => !read.has(storage));
    context.perform(this.name, (batch) => this.#items(batch, call, variant, tensors), fresh, replaced);
    for (const tensor of fresh) context.scopes.own(tensor);

    const names = new Set([...this.signature.results, ...call.wanted.map(({ name }) => name)]);
    const results = [...names].map((name) => tensors.get(name));
    return results.length > 1 ? results : results[0];
  }

  /** @param {Batch} batch @param {Call} call @param {Variant} variant @param {Map<string, Tensor>} tensors */
  #items(batch, call, variant, tensors) {
    const { context } = this;
    const launches = launchesOf(variant.steps, call.known);
    const bound = new Set(launches.flatMap(({ dispatch }) => dispatch.bindings.map((binding) => binding.buffer)));
    const parameters = this.signature.parameters.filter(isTensor);
    const reused = parameters.filter(({ name }) => variant.aliased.includes(name)).map(({ reuses }) => reuses);
    const used = parameters.filter(({ name }) => bound.has(name));
    const written = new Set(
      used.filter(({ name, kind }) => kind !== "in" || reused.includes(name)).map(({ name }) => name),
    );
    const passed = new Map([...tensors].filter(([name]) => bound.has(name)));
    const staged = toStage(context, variant, launches, passed, written);
    const scratch = (/** @type {number} */ bytes) => batch.scratch(bytes);

    /** @type {Map<string, Operand>} */
    const operands = new Map();
    const [before, after] = /** @type {import("./batch.js").Item[][]} */ ([[], []]);
    for (const parameter of used) {
      const { name, kind } = parameter;
      const tensor = tensors.get(name);
      if (tensor && !staged.has(name)) operands.set(name, tensor);
      else if (!tensor && kind === "in") operands.set(name, this.#constant(parameter, call));
      else {
        const twin = Tensor.empty(context, ...call.formOf(parameter), scratch);
        operands.set(name, twin);
        if (tensor && kind !== "out") before.push(...copyItems(context, tensor, twin));
        if (tensor && written.has(name)) after.push(...copyItems(context, twin, tensor));
      }
    }
    for (const [name, { dtype, shape }] of Object.entries(variant.scratch).filter(([name]) => bound.has(name))) {
      const extents = shape.map((extent) => Math.max(evaluate(extent, call.known), 0));
      operands.set(name, Tensor.empty(context, extents, dtype, scratch));
    }
    return [...before, ...itemsFor(context, variant, launches, operands, () => scratch(16)), ...after];
  }

  /** An absent input as a tensor. @param {TensorParameter} parameter @param {Call} call */
  #constant(parameter, call) {
    const { context } = this;
    const [[shape, dtype], value] = [call.formOf(parameter), evaluate(parameter.fill ?? 0, call.known)];
    const [key, count] = [`${parameter.name} ${dtype}`, product(shape)];
    let kept = this.#constants.get(key);
    if (!kept || !Object.is(kept.value, value) || kept.tensor.byteLength < count * formatOf(dtype).size) {
      const tensor = Tensor.empty(context, [count], dtype);
      upload(context.queue, tensor.storage, 0, bytesOf(new Float64Array(count).fill(value), dtype, count));
      kept?.tensor.free();
      this.#constants.set(key, (kept = { value, tensor }));
    }
    return new Tensor(context, kept.tensor.storage, dtype, dense(shape));
  }
}

/**
 * The tensors that cannot be bound where they lie.
 * @param {Context} context @param {Variant} variant @param {Launch[]} launches
 * @param {Map<string, Tensor>} tensors @param {Set<string>} written
 */
function toStage(context, variant, launches, tensors, written) {
  const some = [...tensors].filter(([, tensor]) => tensor.byteLength > 0);
  const awkward = some.filter(([name, { layout }]) => !isDense(layout) || layout.first % variant.grains[name]);
  const staged = new Set(awkward.map(([name]) => name));
  const meet = (/** @type {number[]} */ a, /** @type {number[]} */ b) => a[0] < b[1] && b[0] < a[1];

  /** WebGPU lets a dispatch write one buffer through two bindings, but not write it and only read it. */
  const areMixed = (/** @type {string[]} */ ...names) =>
    launches.some(({ dispatch }) => {
      return (
        new Set(dispatch.bindings.filter(({ buffer }) => names.includes(buffer)).map((one) => one.writable)).size > 1
      );
    });

  for (const [name, tensor] of some.filter(([name]) => written.has(name))) {
    for (const [other, neighbour] of some) {
      if (other === name || neighbour.storage.buffer !== tensor.storage.buffer) continue;
      const areDense = isDense(tensor.layout) && isDense(neighbour.layout);
      if (
        written.has(other) &&
        (areDense ? meet(tensor.byteBounds, neighbour.byteBounds) : isSameView(tensor, neighbour))
      ) {
        throw new ArgumentError(`\`${name}\` and \`${other}\` are both written, so they should not overlap, but do`);
      }
      if (staged.has(name) || staged.has(other)) continue;
      if (meet(boundBytes(context, tensor), boundBytes(context, neighbour)) || areMixed(name, other)) {
        staged.add(neighbour.byteLength <= tensor.byteLength ? other : name);
      }
    }
  }
  return staged;
}
