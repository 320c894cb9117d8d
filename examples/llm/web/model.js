// The model of layers.py and network.py, on deg's browser module, with the sums that suit few rows.

import { under } from "./gguf.js";

const ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3moe"];
const PAGE = 16;
const CHUNK = 64; // tokens of a prompt at a time, which bounds the activations and the wait for Stop

export function configOf(fields) {
  const architecture = fields.get("general.architecture");
  if (!ARCHITECTURES.includes(architecture)) {
    throw new Error(`This page runs ${ARCHITECTURES.join(", ")}, and the file's architecture is ${architecture}.`);
  }
  const sizes = under(`${architecture}.`, fields);
  const scaling = sizes["rope.scaling.type"] ?? "linear";
  if (!["none", "linear"].includes(scaling)) throw new Error(`This page cannot scale positions by ${scaling}.`);
  const heads = sizes["attention.head_count"];
  const headSize = sizes["attention.key_length"] ?? sizes.embedding_length / heads;
  return {
    heads,
    headSize,
    layers: sizes.block_count,
    width: sizes.embedding_length,
    kvHeads: sizes["attention.head_count_kv"] ?? heads,
    pairs: (sizes["rope.dimension_count"] ?? headSize) / 2,
    positions: sizes.context_length,
    eps: sizes["attention.layer_norm_rms_epsilon"],
    theta: sizes["rope.freq_base"] ?? 10000,
    slowing: (scaling === "linear" && (sizes["rope.scaling.factor"] ?? sizes["rope.scale_linear"])) || 1,
    interleaved: architecture === "llama",
    expertsUsed: sizes.expert_used_count,
  };
}

export class Model {
  static async load(deg, config, weights) {
    const model = Object.assign(new Model(), { deg, config, dtype: weights.dtype, layers: [], norms: [] });
    model.table = await weights.matrix("token_embd");
    model.head = weights.has("output.weight") ? await weights.matrix("output") : model.table;
    for (let number = 0; number < config.layers; number++) {
      const at = (name) => `blk.${number}.${name}`;
      const sparse = weights.has(at("ffn_gate_inp.weight"));
      const [gate, up, down] = ["gate", "up", "down"].map((part) => at(`ffn_${part}${sparse ? "_exps" : ""}`));
      const joined = sparse || weights.isPacked(gate);
      const headNorms = weights.has(at("attn_q_norm.weight")) ? await weights.norm(at("attn_q_norm"), at("attn_k_norm")) : undefined;
      model.norms.push(await weights.norm(at("attn_norm")), await weights.norm(at("ffn_norm")));
      model.layers.push({
        qkv: await weights.linear(at("attn_q"), at("attn_k"), at("attn_v")),
        headNorms: headNorms?.reshape([2, -1]),
        output: await weights.linear(at("attn_output")),
        router: sparse && (await weights.matrix(at("ffn_gate_inp"))),
        joined: joined && (await weights.linear(gate, up)),
        fused: !joined && [await weights.matrix(gate), await weights.matrix(up)],
        down: await weights.matrix(down),
      });
    }
    model.norms.push(await weights.norm("output_norm"));
    const factors = weights.has("rope_freqs.weight") ? await weights.numbers("rope_freqs.weight") : [];
    const { pairs, theta, slowing } = config;
    model.frequencies = Array.from({ length: pairs }, (_, n) => theta ** (-n / pairs) / (factors[n] ?? 1) / slowing);
    weights.refuseUnread();
    return model;
  }

  /** Records a step and drops it. That throws if the site lacks one of this model's kernels. */
  check() {
    this.deg.scope(() => this.#record(this.#memory(1, 1, 0), [0], { seeds: [0], temperature: 0 }).graph.free());
  }

  /** Reads the prompt once, telling `onRead` the share that is done, and then yields each step's tokens: one a seed. */
  async *generate(prompt, { steps, onRead, signal, ...sampling }) {
    const { deg, config } = this;
    const [rows, last] = [sampling.seeds.length, prompt.length - 1];
    if (last < 0 || last + steps > config.positions) {
      throw new Error(`The prompt and ${steps} more tokens should fill from 1 to ${config.positions} positions.`);
    }
    // The forks share the prompt's whole pages, and each reads the rest into its own.
    const shared = last - (last % PAGE);
    const memory = deg.scope(() => this.#memory(rows, last + steps, shared / PAGE));
    const unread = prompt.slice(0, last).flatMap((token, pos) => Array.from({ length: pos < shared ? 1 : rows }, (_, row) => [token, row, pos]));
    let step = {};
    try {
      for (let first = 0; first < unread.length && !signal?.aborted; first += CHUNK) {
        const chunk = unread.slice(first, first + CHUNK);
        const column = (place) => deg.tensor(chunk.map((entry) => entry[place]), [chunk.length], "i32");
        deg.scope(() => void this.#forward(memory, column(0), column(1), column(2)));
        await deg.synchronize();
        onRead?.((first + chunk.length) / unread.length);
      }
      if (signal?.aborted) return;
      step = deg.scope(() => this.#record(memory, prompt, sampling));
      await step.graph.ready();
      onRead?.(1);
      for (let done = 0; done < steps && !signal?.aborted; done++) {
        step.graph.replay();
        yield await step.token.read();
      }
    } finally {
      for (const thing of [...Object.values(step), ...Object.values(memory).flat()]) thing.free();
      deg.trim();
    }
  }

  #memory(rows, context, shared) {
    const { deg, frequencies } = this;
    const { kvHeads, headSize, pairs, interleaved } = this.config;
    const slots = Math.ceil(context / PAGE);
    const page = (row, slot) => (slot < shared ? slot : slot + row * (slots - shared));
    const turn = (pos, at) => (at < pairs ? Math.cos : Math.sin)(pos * frequencies[at % pairs]);
    const grid = (height, width, value) => Float64Array.from({ length: height * width }, (_, at) => value(Math.floor(at / width), at % width));
    return {
      caches: this.layers.map(() => deg.zeros([2, page(rows - 1, slots - 1) + 1, PAGE, kvHeads, headSize], this.dtype)),
      table: deg.tensor(grid(rows, slots, page), [rows, slots], "i32"),
      turns: deg.tensor(grid(context, 2 * pairs, turn), [context, 2, ...(interleaved ? [pairs, 1] : [1, pairs])], "f32"),
    };
  }

  /** The step leaves its tokens and positions where the next one reads them, so one recording serves for all. */
  #record(memory, prompt, { seeds, temperature, topK = 0, topP = 1, minP = 0 }) {
    const { deg } = this;
    const column = (values, dtype = "i32") => deg.tensor(values, [seeds.length], dtype);
    const same = (value, dtype) => column(seeds.map(() => value), dtype);
    const [token, seq, pos, drawn] = [same(prompt.at(-1)), column([...seeds.keys()]), same(prompt.length - 1), same(0)];
    const graph = deg.record(() => {
      const logits = deg.ops.logits_small(this.#forward(memory, token, seq, pos), this.head);
      const filters = topK > 0 || topP < 1 || minP > 0;
      const limits = filters ? { top_k: same(topK), top_p: same(topP, "f32"), min_p: same(minP, "f32") } : {};
      deg.ops.sample(logits, same(temperature, "f32"), column(seeds), drawn, { ...limits, token });
      for (const counter of [pos, drawn]) deg.ops.advance(counter);
    });
    return { graph, token };
  }

  #forward({ caches, table, turns }, token, seq, pos) {
    const { deg, norms } = this;
    const { ops } = deg;
    const { width, headSize, eps, expertsUsed } = this.config;
    const [rows] = token.shape;
    const x = deg.zeros([rows, width], this.dtype);
    const [residual] = ops.embed(this.table, token, norms[0], { eps, y: x });
    const add = (parts, w, share) => void ops.add_and_norm(parts.reshape([rows, -1, width]), residual, w, { share, eps, rescale: !!share, y: x });
    for (const [number, { qkv, headNorms: w, output, router, joined, fused, down }] of this.layers.entries()) {
      deg.scope(() => {
        const [cache, heads] = [caches[number], this.#linear(x, qkv).reshape([rows, 1, -1, headSize])];
        const q = ops.rotate_and_cache(heads, turns, cache, table, seq, pos, { w, eps: w ? eps : 0 });
        const o = ops.ragged_attention(q, cache.slice(0), cache.slice(1), table, seq, pos);
        add(this.#linear(o.reshape([rows, -1]), output), norms[2 * number + 1]);
        if (!router) {
          const inner = fused ? ops.swiglu_small(x, ...fused) : ops.silu_gate(this.#linear(x, joined).reshape([rows, 2, -1]));
          return add(ops.linear_small(inner, down), norms[2 * number + 2]);
        }
        const [expert, share] = ["i32", "f32"].map((dtype) => deg.zeros([rows, expertsUsed], dtype));
        ops.choose_experts(ops.logits_small(x, router), expert, share);
        const both = this.#sideBySide([rows, expertsUsed], joined, (y, w) => ops.expert_linear(x.reshape([rows, 1, -1]), w, expert, { y }));
        add(ops.expert_linear(ops.silu_gate(both.reshape([rows, expertsUsed, 2, -1])), down, expert), norms[2 * number + 2], share);
      });
    }
    return x;
  }

  #linear(x, products) {
    return this.#sideBySide([x.shape[0]], products, (y, w, bias) => this.deg.ops.linear_small(x, w, { bias, y }));
  }

  /** `multiply` fills the columns of each product, or makes the result if there is only one. */
  #sideBySide(rows, products, multiply) {
    if (products.length === 1) return multiply(undefined, ...products[0]);
    const y = this.deg.zeros([...rows, products.reduce((columns, [w]) => columns + w.shape.at(-2), 0)], this.dtype);
    let first = 0;
    for (const [w, bias] of products) multiply(y.slice(...rows.map(() => null), [first, (first += w.shape.at(-2))]), w, bias);
    return y;
  }
}
