// The public types that every build shares.

/** What `read` gives for each type. Narrow floats are widened, which is exact. */
export interface Values {
  f32: Float32Array;
  f16: Float32Array;
  bf16: Float32Array;
  e4m3: Float32Array;
  e5m2: Float32Array;
  i32: Int32Array;
  u32: Uint32Array;
  i16: Int16Array;
  u16: Uint16Array;
  i8: Int8Array;
  u8: Uint8Array;
  bool: Uint8Array;
}

export type DType = keyof Values;

/**
 * Numbers and bigints are converted. These are taken as bits: buffers, a Uint8Array for fp8, a Uint16Array for 16-bit
 * types, and a Uint32Array for i32.
 */
export type Data = ArrayLike<number | bigint> | readonly boolean[] | ArrayBuffer | DataView;

/** For one axis: an index, which drops it; `[start, stop, step]` as in Python; or null for all of it. */
export type Range = number | null | readonly [start?: number | null, stop?: number | null, step?: number];

/** A view of device memory. */
export interface Tensor<T extends string = DType> {
  readonly shape: readonly number[];
  readonly dtype: T;
  /** In elements. */
  readonly strides: readonly number[];
  /** The buffer that holds it. After `free`, deg may put something else there. */
  readonly buffer: GPUBuffer;
  /** Of its first element in `buffer`. */
  readonly byteOffset: number;
  /** Its elements in order, after the work queued so far. Rejects if any work that made them failed. */
  read(): Promise<Values[T & DType]>;
  /** The same as they are stored. */
  readBytes(): Promise<ArrayBuffer>;
  /** Replaces every element. */
  write(data: Data): void;
  /** A view in another shape, one extent of which may be -1. */
  reshape(shape: readonly number[]): Tensor<T>;
  /** A view. Python's `x[0, :, 2:6]` is `x.slice(0, null, [2, 6])`. */
  slice(...ranges: Range[]): Tensor<T>;
  /** A view with the axes in this order, or else reversed. */
  transpose(axes?: readonly number[]): Tensor<T>;
  /** A dense copy, made on the device. It can be recorded. */
  copy(): Tensor<T>;
  /** Returns its memory, and so that of every view of it, to the pool. A wrapped GPUBuffer is left alone. */
  free(): void;
}

/** A read-only tensor whose last axis is blocks of a format. It can stand for an input that was built for them. */
export interface Packed {
  /** It counts values. */
  readonly shape: readonly number[];
  readonly format: string;
  /** On the device. */
  readonly byteLength: number;
  /** A view. Only the leading axes can be sliced. */
  slice(...ranges: Range[]): Packed;
  free(): void;
}

/** The calls that `record` captured. */
export interface Graph<Result = unknown> {
  /** What the recorded function returned. */
  readonly result: Result;
  /** Runs the calls again, on what their tensors hold now. It does not wait. */
  replay(): void;
  /** Resolves once its shaders have compiled. */
  ready(): Promise<void>;
  /** Adds the calls to your encoder as one compute pass. Await `ready` first. */
  encode(encoder: GPUCommandEncoder): void;
  /** Lets go of its scratch and its tensors. Submit any encoder that holds it first. */
  free(): void;
}

export interface LoadOptions {
  /** Without one, deg requests a device with subgroups and the largest buffers that the adapter has. */
  device?: GPUDevice;
}

export interface Library<Ops> {
  readonly device: GPUDevice;
  readonly ops: Ops;
  /** Copies data to the device. The type defaults to one that holds a typed array's elements, and else to f32. */
  tensor(data: Int32Array | Uint32Array | Int16Array | Uint16Array, shape: readonly number[]): Tensor<"i32">;
  tensor(data: BigInt64Array | BigUint64Array | readonly bigint[], shape: readonly number[]): Tensor<"i32">;
  tensor(data: Int8Array, shape: readonly number[]): Tensor<"i8">;
  tensor(data: Uint8Array | Uint8ClampedArray, shape: readonly number[]): Tensor<"u8">;
  tensor(data: Float16Array, shape: readonly number[]): Tensor<"f16">;
  tensor<T extends DType = "f32">(data: Data, shape: readonly number[], dtype?: T): Tensor<T>;
  /** Wraps your buffer without a copy. It needs STORAGE usage, and COPY_SRC or COPY_DST to be read or written. */
  tensor<T extends DType = "f32">(
    buffer: GPUBuffer,
    shape: readonly number[],
    dtype?: T,
    byteOffset?: number,
  ): Tensor<T>;
  zeros<T extends DType = "f32">(shape: readonly number[], dtype?: T): Tensor<T>;
  /** Copies blocks to the device, laid out for the kernels. `shape` counts values, and `format` is one of the build's. */
  packed(bytes: Uint8Array | DataView | ArrayBuffer, shape: readonly number[], format: string): Packed;
  /** Captures the calls that `calls` makes, and runs none of them. It must not be async. */
  record<Result>(calls: () => Result): Graph<Result>;
  /**
   * Runs `calls`, then frees every tensor that it made, but for those in what it returns. It must not be async, but it
   * may return the promise of a `read`.
   */
  scope<Result>(calls: () => Result): Result;
  /** Resolves once every earlier call has been submitted to `device.queue`. */
  flush(): Promise<void>;
  /** Waits for all the work so far. Rejects if any since the last `synchronize` failed. */
  synchronize(): Promise<void>;
  /** Destroys the pooled buffers that are not in use. */
  trim(): void;
}
