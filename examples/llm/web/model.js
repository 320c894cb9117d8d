// The model of model.py, on deg's browser module. JavaScript frees no GPU memory by itself, so each call lists its own.

export class Model {
  /** `weights` maps each name to its `{ shape, bytes }`, which are of type `dtype`. */
  constructor(deg, config, weights, dtype) {
    Object.assign(this, { deg, config, dtype });

    function upload(...names) {
      const parts = names.map((name) => weights.get(`${name}.weight`));
      const rows = parts.reduce((total, part) => total + part.shape[0], 0);
      const tensor = deg.zeros([rows, ...parts[0].shape.slice(1)], dtype);
      let row = 0;
      for (const { shape, bytes } of parts) {
        tensor.slice([row, (row += shape[0])]).write(new DataView(bytes.buffer, bytes.byteOffset, bytes.length));
      }
      return tensor;
    }

    const names = Array.from({ length: config.layers }, (_, number) => `model.layers.${number}`);
    const norms = [...names.map((name) => upload(`${name}.input_layernorm`)), upload("model.norm")];
    this.firstNorm = norms[0];
    this.layers = names.map((name, number) => ({
      qkv: upload(...["q", "k", "v"].map((part) => `${name}.self_attn.${part}_proj`)),
      output: upload(`${name}.self_attn.o_proj`),
      mlpNorm: upload(`${name}.post_attention_layernorm`),
      gate: upload(`${name}.mlp.gate_proj`),
      up: upload(`${name}.mlp.up_proj`),
      down: upload(`${name}.mlp.down_proj`),
      nextNorm: norms[number + 1],
    }));
    this.table = upload("model.embed_tokens");
    this.head = weights.has("lm_head.weight") ? upload("lm_head") : this.table;
    const half = config.head_size / 2;
    const angles = Float64Array.from(
      { length: config.positions * half },
      (_, at) => Math.floor(at / half) * config.rope_theta ** (-(at % half) / half),
    );
    [this.cosines, this.sines] = [Math.cos, Math.sin].map((of) => deg.tensor(angles.map(of), [config.positions, half], "f32"));
  }

  /** Reads the prompt once, calls `onRead`, and then yields each step's tokens: one for each seed. */
  async *generate(prompt, { seeds, temperature, steps, onRead }) {
    const { deg, config } = this;
    const [rows, cached] = [seeds.length, prompt.length - 1];
    if (cached < 0 || cached + steps > config.positions) {
      throw new Error(`The prompt and ${steps} more tokens should fill from 1 to ${config.positions} positions.`);
    }
    const owned = [];
    const own = (thing) => (owned.push(thing), thing);
    const forEachFork = (value, dtype) => own(deg.tensor(Array(rows).fill(value), [rows], dtype));
    try {
      const prefix = this.#newCache(own, 1, cached);
      const zero = own(deg.zeros([1], "i32"));
      const earlier = own(deg.tensor(prompt.slice(0, -1), [1, cached], "i32"));
      this.#forward(own, earlier, prefix, zero, this.#newCache(own, 1, 0), zero, false);

      const cache = this.#newCache(own, rows, steps);
      const [tokens, position, before] = [prompt.at(-1), 0, cached].map((value) => forEachFork(value, "i32"));
      const [temperatures, rowSeeds] = [forEachFork(temperature, "f32"), own(deg.tensor(seeds, [rows], "i32"))];
      const step = own(
        deg.record(() => {
          const x = this.#forward(own, tokens.reshape([rows, 1]), cache, position, prefix, before, true);
          deg.ops.sample(own(deg.ops.score_tokens(x, this.head)), temperatures, rowSeeds, position, { token: tokens });
          deg.ops.advance(position);
        }),
      );
      await Promise.all([step.ready(), deg.synchronize()]);
      onRead?.();
      for (let done = 0; done < steps; done++) {
        step.replay();
        yield await tokens.read();
      }
    } finally {
      for (const thing of owned) thing.free();
    }
  }

  #newCache(own, rows, slots) {
    const shape = [rows, this.config.kv_heads, slots, this.config.head_size];
    return this.layers.map(() => [0, 1].map(() => own(this.deg.zeros(shape, this.dtype))));
  }

  #forward(own, tokens, cache, start, prefix, before, decoding) {
    const { ops } = this.deg;
    const { heads, kv_heads: kvHeads, head_size: headSize, eps } = this.config;
    const [linear, swiglu] = decoding ? [ops.linear_small, ops.swiglu_small] : [ops.linear, ops.swiglu];
    const [rows, length] = tokens.shape;
    const prefixOffset = own(this.deg.zeros([rows], "i32"));
    const residual = own(ops.embedding(this.table, tokens));
    let x = own(ops.rms_norm_llama(residual, this.firstNorm, { eps }));
    for (const [number, layer] of this.layers.entries()) {
      const shared = prefix[number].map((half) => half.slice(0));
      const qkv = own(linear(x, layer.qkv)).reshape([rows, length, heads + 2 * kvHeads, headSize]);
      const q = own(ops.rotate_and_cache(qkv, this.cosines, this.sines, start, before, ...cache[number]));
      x = own(ops.fork_attention(q, ...shared, ...cache[number], start, prefixOffset, before));
      x = own(linear(x.reshape([rows, length, heads * headSize]), layer.output));
      x = own(ops.add_rms_norm(x, residual, layer.mlpNorm, { eps }));
      x = own(linear(own(swiglu(x, layer.gate, layer.up)), layer.down));
      x = own(ops.add_rms_norm(x, residual, layer.nextNorm, { eps }));
    }
    return x;
  }
}
