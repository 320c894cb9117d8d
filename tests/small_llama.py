"""Small random checkpoints, saved by transformers itself, for the tests of examples/llm."""

import json

import gguf
import numpy as np
from checkpoint import Checkpoint
from convert import write_gguf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHAT = "<|im_start|>user\n{{ messages[0]['content'] }}<|im_end|>\n"
VOCABULARY = 288

SIZES = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "vocab_size": VOCABULARY, "max_position_embeddings": 2048,
    "bos_token_id": 0, "eos_token_id": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}  # fmt: skip
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
KINDS = {
    "llama": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 300.0, **LLAMA3}}),
    "llama with biases": (
        "llama", {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}}
    ),
    "qwen2": ("qwen2", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3moe with a dense layer": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3.5": ("qwen3_5_text", {
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 16, "linear_value_head_dim": 24,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
    }),
}  # fmt: skip

TEXTS = [
    "",
    "<|im_start|>user\nIt's 2024, and THEY'LL've paid $1,234.50!<|im_end|>\n",
    "  two  spaces\t\ttabs \n\n\nlines   ",
    "Größe ½ ٣ 漢字 🐈‍⬛ e\u0301 \u00a0\u0085\ufeff x",
    "def fooBar(x):\n    return x**2  # <|im_ 3 4 aaaaaaa abc ab",
]
_PIECES = ["bc", "ab", "▁a", "▁", "a", "b", "c"]
SENTENCEPIECE = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_PIECES],
    "token_type": [2, 3, 3] + [6] * 256 + [1] * len(_PIECES),
    "scores": [0.0] * 259 + [-1.0 - place for place in range(len(_PIECES))],
}


def gguf_vocabulary(tokenizer, pre):
    """The fields under `tokenizer.ggml`."""
    tokens, added = range(tokenizer.get_vocab_size()), tokenizer.get_added_tokens_decoder()
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [tokenizer.id_to_token(token) for token in tokens],
        "token_type": [3 if token in added else 1 for token in tokens],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
    }


def save_small(folder, kind, **sizes):
    """Gives the model, in f32."""
    import torch
    import transformers

    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<|im_start|>", "<|im_end|>"], initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )  # fmt: skip
    tokenizer.train_from_iterator(["user\nthe quick brown fox jumps over the lazy dog and a small grey cat"], trainer)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT}))

    torch.manual_seed(0)
    model_type, own = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | own | sizes)))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(1, 0.2) if weight.ndim == 1 else weight.normal_(0, weight.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return model


def as_gguf(folder):
    write_gguf(Checkpoint(folder), path := folder.with_name(f"{folder.name}.gguf"))
    return path


def rewrite(source, path, fields=None, tensor=lambda name, data: (data, None), keep=lambda name: True):
    """Copies a GGUF file with some fields replaced, or removed by None. `tensor` gives each one's data and format."""
    reader = gguf.GGUFReader(source)
    own = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    own |= fields or {}
    file = gguf.GGUFWriter(path, own.pop("general.architecture"))
    for name, value in own.items():
        if value is not None:
            kinds = reader.fields[name].types if name in reader.fields else [gguf.GGUFValueType.get_type(value)]
            file.add_key_value(name, value, *kinds[:2])
    for one in (one for one in reader.tensors if keep(one.name)):
        data, kind = tensor(one.name, np.array(one.data))
        file.add_tensor(one.name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind.upper()])
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


MIX = {
    "token_embd": "q8_0", "attn_q": "q4_0", "attn_k": "q4_0", "attn_v": "q8_0", "ffn_gate": "q4_0", "ffn_up": "q8_0",
    "ffn_gate_exps": "q4_0", "ffn_up_exps": "q4_0", "ffn_down_exps": "q8_0", "output": "q5_1",
}  # fmt: skip


def quantised(source, path, formats=MIX, back=False):
    """With `back`, the file has the same values in f32."""

    def tensor(name, data):
        if not (name.endswith("weight") and (format := formats.get(name.split(".")[-2]))):
            return data, None
        blocks = gguf.quantize(data, kind := gguf.GGMLQuantizationType[format.upper()])
        return (gguf.dequantize(blocks, kind), None) if back else (blocks, format)

    return rewrite(source, path, tensor=tensor)


def logprobs_of(model, tokens):
    """For each token but the first, from transformers."""
    return logits_of(model, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()


def logits_of(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def greedy(model, prompt, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
