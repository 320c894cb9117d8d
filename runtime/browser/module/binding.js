// Binds a call by following a solved signature, as templates/binder.py does. It reads no data from the device.

import { ArgumentError, shown } from "./errors.js";
import { evaluate } from "./expression.js";
import { Packed } from "./packed.js";
import { Tensor } from "./tensor.js";

/** @import { DType } from "./api.js" */
/** @import { Context } from "./library.js" */
/** @import { BindingStep, Known, Parameter, Signature, TensorParameter } from "./manifest.js" */

/** @param {Parameter} parameter @returns {parameter is TensorParameter} */
export const isTensor = (parameter) => "shape" in parameter;

export class Call {
  /** @type {Map<string, Tensor>} */
  given = new Map();
  /** @type {Known} */
  known = new Map();
  /** @type {Map<string, number[]>} The `distinct` arguments that are on the host. */
  #listed = new Map();

  /** @param {Context} context @param {Signature} signature @param {unknown[]} args */
  constructor(context, signature, args) {
    this.signature = signature;
    for (const [parameter, value] of this.#byParameter(args)) this.#describe(context, parameter, value);
    for (const steps of [signature.kinds, signature.sizes, signature.checks]) this.follow(steps);
    /** The outputs to allocate. */
    this.wanted = signature.parameters.filter(isTensor).filter(({ name }) => this.known.has(`${name}.new`));
    /** Copies of those on the host, to free after the call. */
    this.uploaded = [...this.#listed].map(([name, values]) => {
      const tensor = context.tensor(values, [values.length], "i32");
      this.given.set(name, tensor);
      return tensor;
    });
  }

  /** @param {BindingStep[]} steps */
  follow(steps) {
    const { known } = this;
    for (const { name = "", needs = [], unless = false, value = null, refuse } of steps) {
      if (known.has(name) || !needs.every((one) => known.has(one)) || evaluate(unless, known)) continue;
      if (refuse) throw new ArgumentError(evaluate(refuse, known));
      known.set(name, evaluate(value, known));
    }
  }

  /** The shape and type in which a tensor is stored. @param {TensorParameter} parameter @returns {[number[], DType]} */
  formOf({ name, storedShape, storedType }) {
    const rows = this.known.has(`${name}.format`) && this.given.get(name);
    if (rows) return [[...rows.shape], rows.dtype];
    const shape = /** @type {number[]} */ (evaluate(storedShape, this.known));
    return [shape.map((extent) => Math.max(extent, 0)), evaluate(storedType, this.known)];
  }

  /** @param {string} key @param {object} facts */
  message(key, facts = {}) {
    return evaluate(this.signature.messages[key], new Map(Object.entries(facts)));
  }

  /** Tensors come in order, and then an object may name any parameter. @param {unknown[]} args */
  #byParameter(args) {
    const { parameters } = this.signature;
    const last = args.findLastIndex((arg) => arg !== undefined);
    const hasOptions = args[last] != null && [Object.prototype, null].includes(Object.getPrototypeOf(args[last]));
    const tensors = args.slice(0, hasOptions ? last : last + 1);
    const ordered = parameters.filter((one) => isTensor(one) && !one.keywordOnly);
    if (tensors.length > ordered.length) {
      const most = `${ordered.length} tensors (${ordered.map((one) => one.name).join(", ")}) before its object`;
      throw new ArgumentError(this.message("count", { most, count: tensors.length }));
    }
    const found = new Map(tensors.map((value, place) => [ordered[place], value]));
    for (const [name, value] of Object.entries(hasOptions ? Object(args[last]) : {})) {
      const parameter = parameters.find((one) => one.name === name);
      if (!parameter) throw new ArgumentError(this.message("unknown", { name, hint: this.message("hint") }));
      if (found.get(parameter) != null) throw new ArgumentError(this.message("twice", { name }));
      found.set(parameter, value);
    }
    return found;
  }

  /** @param {Context} context @param {Parameter} parameter @param {unknown} value */
  #describe(context, parameter, value) {
    const { name } = parameter;
    if (value == null) return;
    if (isTensor(parameter) && (value instanceof Tensor || value instanceof Packed)) {
      const [stored, mend] = value instanceof Packed ? [value.stored, "pack it again"] : [value, "wrap its buffer"];
      if (stored.context !== context) throw new ArgumentError(`\`${name}\` comes from another load(); ${mend}`);
      this.given.set(name, stored.live(`\`${name}\``));
      this.known.set(`${name}.shape`, value.shape);
      if (value instanceof Packed) this.known.set(`${name}.format`, value.format);
      else this.known.set(`${name}.dtype`, value.dtype);
      return;
    }
    const values = "distinct" in parameter && (Array.isArray(value) || value instanceof Int32Array) && [...value];
    if (values && values.every(Number.isInteger)) {
      this.#listed.set(name, values);
      this.known.set(`${name}.shape`, [values.length]).set(`${name}.dtype`, "i32").set(`${name}.values`, values);
      return;
    }
    const isNumber = typeof value === "number" || typeof value === "boolean";
    const kind = !isNumber ? "other" : typeof value === "boolean" ? "bool" : Number.isInteger(value) ? "int" : "float";
    this.known.set(`${name}.kind`, kind).set(`${name}.shown`, shown(value));
    this.known.set(`${name}.value`, isNumber ? Number(value) : typeof value === "string" ? value : NaN);
  }
}
