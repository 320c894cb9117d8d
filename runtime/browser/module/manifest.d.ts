// The form of manifest.json, as backends/manifest.py writes it.

import type { DType } from "./api.js";

/** A constant, the name of one of the call's values, or an operation and its operands. */
export type Expression = number | boolean | string | [string, ...Expression[]];

/** A call's dimensions and scalars, by name. */
export type Known = Map<string, number>;

export interface Manifest {
  version: number;
  backend: string;
  /** Repeats the build. */
  command: string;
  /** The length of each piece of a buffer that is bound in several. */
  bindingBytes: number;
  kernels: Record<string, Signature>;
  /** The copy between two views, by the bytes in an element. */
  copy: { rank: number; variants: Record<number, Variant> };
}

export interface Signature {
  doc: string;
  dimensions: string[];
  /** The dimensions that are not compiled in. */
  runTime: string[];
  typeVariables: string[];
  typesInBody: string[];
  parameters: Parameter[];
  variants: Variant[];
}

export interface Parameter {
  name: string;
  kind: "in" | "out" | "inout" | "scalar" | "dtype";
  /** A fixed type, a type variable, or the name of a `dtype` parameter. */
  type: string;
  keywordOnly: boolean;
  optional: boolean;
  /** A scalar's default, or what an absent input reads as. */
  default?: Expression | null;
  defaultText?: string;
}

export interface TensorParameter extends Parameter {
  /** A u4 tensor's counts its values, not its bytes. */
  shape: Expression[];
  shapeText: string[];
  /** Whether the first axis stands for any number of axes. */
  leading: boolean;
  reuses: string | null;
}

export interface Variant {
  label: string;
  sizes: Record<string, number>;
  types: Record<string, string>;
  /** Optional tensors that it does without. */
  absent: string[];
  /** Outputs that are the very input that they reuse. */
  aliased: string[];
  /** Dimensions that must be multiples of 8. */
  even: string[];
  /** Tensors that it binds in several pieces, and how many. */
  pieces: Record<string, number>;
  asserts: [Expression, string][];
  /** For each tensor that it uses, the count of elements that its offset is a multiple of, and is counted in. */
  grains: Record<string, number>;
  scratch: Record<string, { dtype: DType; shape: Expression[] }>;
  steps: Step[];
}

export type Step =
  Dispatch | { branch: { guard: Expression; steps: Step[] }[] } | { repeat: string; count: Expression; steps: Step[] };

export interface Dispatch {
  kernel: string;
  groups: Expression;
  /** Flattened extents, which must fit in 32 bits. */
  counts: Expression[];
  parameters: [name: string, type: string][];
  bindings: { buffer: string; piece: number; writable: boolean }[];
  /** By the least size of subgroup that each needs, from 0 up. */
  forms: { subgroup: number; file: string }[];
}
