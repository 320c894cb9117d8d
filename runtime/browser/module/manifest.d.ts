// The form of manifest.json, as backends/build/manifest.py and compiler/binding.py write it.

import type { DType } from "./api.js";

/** A constant (a table too), the name of one of the call's values, or an operation and its operands. */
export type Expression = number | boolean | null | object | string | [string, ...Expression[]];

/** A call's values by name: its dimensions, scalars and types, and facts about its arguments. */
export type Known = Map<string, any>;

/** Sets `name` or refuses the call; it is skipped if `name` is set, one of `needs` is not, or `unless` holds. */
export interface BindingStep {
  name?: string;
  needs?: string[];
  unless?: Expression;
  value?: Expression;
  refuse?: Expression;
}

export interface Manifest {
  version: number;
  backend: string;
  /** Repeats the build, from the folder where it was run. */
  command: string;
  /** What it was tiled for, unless it is portable. */
  target?: Target;
  /** For shaders: the length of each piece of a buffer that is bound in several. */
  bindingBytes: number;
  kernels: Record<string, Signature>;
  /** The formats of its packed tensors, by name. */
  formats?: Record<string, BlockFormat>;
  /** For WGSL: the copy between two views, by the bytes in an element. */
  copy: { rank: number; variants: Record<number, Omit<Variant, "serves">> };
}

export interface Target {
  name: string;
  device: string;
  cores: number;
  sharedBytes: number;
  /** For Triton. */
  architecture?: string;
  /** For shaders. */
  vendor?: number;
  threads?: number;
  buffers?: number;
  subgroup?: number;
  matrices?: { dtype: string; m: number; n: number; k: number }[];
}

export interface BlockFormat {
  /** The values of a block, and its bytes. */
  values: number;
  bytes: number;
  /** How a row is stored, by its count of values. */
  rows: Record<number, PackedRow>;
  /** A row's blocks are laid out in runs of this many bytes, the last filled up with zeros. */
  spanBytes?: number;
  /**
   * For each plane, `[at, down, mask, up]`, each by move and then by byte of the plane. Each run gives the plane its
   * next bytes, and a byte is the bitwise or, over its moves, of `(run[at] >> down & mask) << up`.
   */
  moves?: number[][][][];
}

export interface PackedRow {
  /** The type of its elements, and their count. */
  dtype: DType;
  length: number;
  /** In bytes. Any byte outside them is 0. With none, the row is the blocks as they came. */
  planes: [start: number, size: number][];
}

export interface Signature {
  doc: string;
  dimensions: string[];
  /** The dimensions that are not compiled in. */
  runTime: string[];
  typeVariables: string[];
  typesInBody: string[];
  /** Type variables and `dtype` parameters; dimensions and scalars; the outputs that every call returns. */
  types: string[];
  numbers: string[];
  results: string[];
  parameters: (Parameter | TensorParameter)[];
  /** A call takes these three lists of steps in turn, then its variant's `checks`. */
  kinds: BindingStep[];
  sizes: BindingStep[];
  checks: BindingStep[];
  messages: Record<string, Expression>;
  variants: Variant[];
  /** For Triton, the kernel's file and its function there; for SPIR-V, its function in C. */
  module?: string;
  function?: string;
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
  storedShape: Expression;
  storedType: Expression;
  /** The stored element of an absent input. */
  fill?: Expression;
  /** Whether its values must all differ. If it is on the host, the steps are given them as `name.values`. */
  distinct?: boolean;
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
  /** Inputs that are packed, with the values of a row and the bytes of its blocks. */
  packed: Record<string, { format: string; width: number; bytes: number }>;
  /** Tensors that it binds in several pieces, and how many. */
  pieces: Record<string, number>;
  /** Whether its offsets have 64 bits, which only Triton's can. */
  wide: boolean;
  /** Whether it fits a call, by all of the above but `pieces` and `wide`. */
  serves: Expression;
  asserts: [Expression, string][];
  checks: BindingStep[];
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
  /** For shaders. */
  bindings: { buffer: string; piece: number; writable: boolean }[];
  /** For shaders, by the least size of subgroup that each needs, from 0 up. */
  forms: { subgroup: number; file: string }[];
  /** For Vulkan: about how often a thread loops, and the size of subgroup that its matrices need. */
  iterations?: Expression;
  exactSubgroup?: number;
  /** For Triton: the jit function, the tensors that it takes before its `parameters`, and its launch's keywords. */
  function?: string;
  buffers?: string[];
  descriptors?: { buffer: string; shape: Expression[]; block: number[] }[];
  options?: Record<string, number | boolean>;
}
