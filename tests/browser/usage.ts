// What the generated declarations must accept, and what they must refuse.

import { ArgumentError, load, type Deg, type Tensor } from "./wgsl/deg.js";

export async function use(device: GPUDevice): Promise<unknown[]> {
  const deg: Deg = await load({ device });
  const x = deg.tensor([1, 2], [1, 2], "f16");
  const ids = deg.tensor(new Uint32Array(1), [1]);
  const lse = deg.zeros([1]);

  const y: Tensor<"f16"> = deg.ops.rms_norm(x, x, { eps: 1e-6 });
  const withoutWeight: Tensor<"f16"> = deg.ops.rms_norm(x, { eps: 1e-6 });
  const both: [Tensor<"f16">, Tensor<"f32">] = deg.ops.attention(x, x, x, { causal: true, lse: true });
  const filled: Tensor<"f16"> = deg.ops.attention(x, x, x, { lse });
  const tokens: Int32Array = await deg.ops.sample(x, lse, ids, ids).read();
  const nothing: void = deg.ops.advance(ids);
  const recorded: Tensor<"f16"> = deg.record(() => deg.ops.embedding(x.slice(0, [0, 1]), ids)).result;

  const wide: Tensor<"i32"> = deg.tensor(new BigInt64Array(1), [1]);
  const kept: Tensor<"f16"> = deg.scope(() => deg.ops.embedding(x, wide));
  kept.free();

  const w = deg.packed(new Uint8Array(144), [1, 256], "q4_k");
  deg.ops.linear(x, w.slice([0, 1]));

  // @ts-expect-error: a packed tensor cannot be written
  deg.ops.linear(x, w, { y: w });
  // @ts-expect-error: there is no such kernel
  deg.ops.rms_nrom(x);
  // @ts-expect-error: an integer tensor where a float is needed
  deg.ops.rms_norm(ids);
  // @ts-expect-error: there is no such option
  deg.ops.rms_norm(x, { epsilon: 1 });
  // @ts-expect-error: a scalar is a number
  deg.ops.rms_norm(x, { eps: "small" });
  // @ts-expect-error: `base` has no default
  deg.ops.merge_states(x, lse);
  // @ts-expect-error: a tensor is missing
  deg.ops.embedding(x);

  return [y, withoutWeight, both, filled, tokens, nothing, recorded, ArgumentError];
}
