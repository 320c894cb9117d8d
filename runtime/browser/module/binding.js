// Checks a call's arguments against a kernel's signature, and finds its dimensions and types. It touches no data.

import { ArgumentError, listed, shown } from "./errors.js";
import { LARGEST_SIZE, evaluate, product, solve, unknownsIn } from "./expression.js";
import { Tensor } from "./tensor.js";

/** @import { DType } from "./api.js" */
/** @import { Context } from "./library.js" */
/** @import { Expression, Known, Parameter, Signature, TensorParameter } from "./manifest.js" */

/**
 * @typedef {object} Call
 * @property {Signature} signature
 * @property {Map<string, Tensor>} given
 * @property {TensorParameter[]} wanted The outputs to allocate.
 * @property {Known} known
 * @property {Map<string, string>} types The `dtype` parameters, and the type variables that tensors have bound.
 * @property {Map<string, readonly number[]>} leading The axes that each `*R` stands for.
 */

const OPEN_TYPES = ["f32", "f16", "bf16"];
const NAMED_TYPES = [...OPEN_TYPES, "f64", "i32", "i8", "u8", "u4", "bool"];

/** @param {Parameter} parameter @returns {parameter is TensorParameter} */
export const isTensor = (parameter) => "shape" in parameter;

/** @param {Parameter} parameter */
function annotation(parameter) {
  if (isTensor(parameter)) return `a tensor ${parameter.type}${listed(parameter.shapeText)}`;
  if (parameter.kind === "dtype") return `one of ${NAMED_TYPES.join(", ")}`;
  return { bool: "true or false", i32: "a whole number that fits in 32 bits" }[parameter.type] ?? "a number";
}

/** @param {Parameter} parameter @param {Map<string, string>} types */
export function typeOf({ type }, types) {
  return NAMED_TYPES.includes(type) ? type : (types.get(type) ?? "f32");
}

/** @param {Parameter} parameter @param {Map<string, string>} types */
export function storedType(parameter, types) {
  return /** @type {DType} */ (typeOf(parameter, types).replace("u4", "u8"));
}

/** The shape that a tensor should have. @param {TensorParameter} parameter @param {Call} call */
export function shapeOf(parameter, { known, types, leading }) {
  const extents = parameter.shape.map((extent) => evaluate(extent, known));
  if (typeOf(parameter, types) === "u4") extents.push(Math.ceil(Number(extents.pop()) / 2));
  const axes = leading.get(parameter.shapeText[0]);
  return axes && product(axes) === extents[0] ? [...axes, ...extents.slice(1)] : extents;
}

/** @param {Context} context @param {Signature} signature @param {unknown[]} args @returns {Call} */
export function bind(context, signature, args) {
  const named = byName(signature, args);
  /** @type {Call} */
  const call = { signature, given: new Map(), wanted: [], known: new Map(), types: new Map(), leading: new Map() };
  for (const parameter of signature.parameters) accept(context, call, parameter, named.get(parameter.name));
  bindTypes(call);
  bindDimensions(call);
  return call;
}

/** @param {Signature} signature @param {unknown[]} args */
function byName({ parameters }, args) {
  const last = args.findLastIndex((arg) => arg !== undefined);
  const hasOptions = args[last] != null && [Object.prototype, null].includes(Object.getPrototypeOf(args[last]));
  const tensors = args.slice(0, hasOptions ? last : last + 1);
  const ordered = parameters.filter((one) => isTensor(one) && !one.keywordOnly).map((one) => one.name);
  if (tensors.length > ordered.length) {
    const expected = `${ordered.length} tensors (${ordered.join(", ")}) and then an object`;
    throw new ArgumentError(`it takes at most ${expected}, but was given ${tensors.length} arguments before that`);
  }
  const named = new Map(tensors.map((value, place) => [ordered[place], value]));
  for (const [name, value] of Object.entries(hasOptions ? Object(args[last]) : {})) {
    const names = parameters.map((one) => one.name);
    if (!names.includes(name)) throw new ArgumentError(`it has no parameter \`${name}\`. It has ${names.join(", ")}.`);
    if (named.get(name) != null) throw new ArgumentError(`\`${name}\` is given twice, by position and by name`);
    named.set(name, value);
  }
  return named;
}

/** @param {Context} context @param {Call} call @param {Parameter} parameter @param {unknown} value */
function accept(context, call, parameter, value) {
  const { name, kind, type, optional } = parameter;
  const refusal = () => new ArgumentError(`\`${name}\` should be ${annotation(parameter)}, but is ${shown(value)}`);
  if (isTensor(parameter) && kind === "out" && (value == null || (optional && typeof value === "boolean"))) {
    if (value || !optional) call.wanted.push(parameter);
  } else if (value == null && !optional) {
    throw new ArgumentError(`\`${name}\` is missing; it should be ${annotation(parameter)}`);
  } else if (kind === "dtype") {
    const chosen = value ?? parameter.defaultText;
    if (typeof chosen !== "string" || !NAMED_TYPES.includes(chosen)) throw refusal();
    call.types.set(name, chosen);
  } else if (value != null && kind === "scalar") {
    const isNumber = typeof value === "number" && (type === "f32" || (value | 0) === value);
    if (type === "bool" ? typeof value !== "boolean" : !isNumber) throw refusal();
    call.known.set(name, Number(value));
  } else if (value != null) {
    if (!(value instanceof Tensor)) throw refusal();
    if (value.context !== context) throw new ArgumentError(`\`${name}\` comes from another load(); wrap its buffer`);
    call.given.set(name, value.live(`\`${name}\``));
  }
}

/** The tensors that the caller passed, each with its parameter. @param {Call} call */
function givenIn({ signature, given }) {
  return signature.parameters.filter(isTensor).flatMap((parameter) => {
    const tensor = given.get(parameter.name);
    return tensor ? [{ parameter, tensor }] : [];
  });
}

/** @param {Call} call */
function bindTypes(call) {
  const sources = new Map([...call.types.keys()].map((name) => [name, `the parameter \`${name}\``]));
  for (const { parameter, tensor } of givenIn(call)) {
    const { name, type } = parameter;
    if (call.signature.typeVariables.includes(type) && !call.types.has(type)) {
      if (!OPEN_TYPES.includes(tensor.dtype)) {
        throw new ArgumentError(`\`${name}\` should be f32, f16 or bf16, but is ${tensor.dtype}`);
      }
      call.types.set(type, tensor.dtype);
      sources.set(type, `\`${name}\``);
    }
    const expected = storedType(parameter, call.types);
    if (tensor.dtype !== expected) {
      const reason = sources.has(type)
        ? `, like ${sources.get(type)}`
        : type === "u4"
          ? ", with two values a byte"
          : "";
      throw new ArgumentError(`\`${name}\` should be ${expected}${reason}, but is ${tensor.dtype}`);
    }
  }
}

/** @param {Call} call */
function bindDimensions(call) {
  const { signature, known, leading } = call;
  const [exact, doubled] = /** @type {[Expression, number][][]} */ ([[], []]);
  /** @param {TensorParameter} parameter @param {Tensor} tensor */
  const misshapen = ({ name, shapeText }, tensor, sizes = "") =>
    new ArgumentError(
      `\`${name}\` should have the shape ${listed(shapeText)}${sizes}, but has ${listed(tensor.shape)}`,
    );

  for (const { parameter, tensor } of givenIn(call)) {
    const count = tensor.shape.length - parameter.shape.length + 1;
    if (count < 0 || (count !== 1 && !parameter.leading)) throw misshapen(parameter, tensor);
    const axes = tensor.shape.slice(0, count);
    if (parameter.leading && !leading.has(parameter.shapeText[0])) leading.set(parameter.shapeText[0], axes);
    const extents = [product(axes), ...tensor.shape.slice(count)];
    for (const [axis, extent] of parameter.shape.entries()) {
      // The last byte of a u4 row may be half empty, so any other tensor knows better.
      const isPacked = axis === extents.length - 1 && typeOf(parameter, call.types) === "u4";
      if (isPacked) doubled.push([extent, 2 * extents[axis]]);
      else exact.push([extent, extents[axis]]);
    }
  }
  for (const equations of [[], exact, [...exact, ...doubled]]) {
    solve(equations, known, signature.dimensions);
    for (const { name, kind, default: value } of signature.parameters) {
      if (kind === "scalar" && !known.has(name) && value != null && !unknownsIn([value], known).length) {
        known.set(name, evaluate(value, known));
      }
    }
  }
  for (const parameter of signature.parameters.filter(isTensor)) {
    const { name } = parameter;
    const [unknown] = unknownsIn(parameter.shape, known);
    if (unknown) {
      throw new ArgumentError(
        `no argument settles ${unknown}, on which the shape of \`${name}\` depends; pass \`${name}\``,
      );
    }
    const [tensor, expected] = [call.given.get(name), shapeOf(parameter, call)];
    if (tensor && String(tensor.shape) !== String(expected))
      throw misshapen(parameter, tensor, ` = ${listed(expected)}`);
    if (expected.some((extent) => extent < 0 || extent > LARGEST_SIZE)) {
      throw new ArgumentError(
        `\`${name}\` would have the shape ${listed(expected)}, outside the limits of 0 and ${LARGEST_SIZE}`,
      );
    }
  }
}
