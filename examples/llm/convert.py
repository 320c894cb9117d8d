"""Writes a model from a folder as GGUF, unquantised: python examples/llm/convert.py NAME_OR_FOLDER model.gguf"""

import json
from pathlib import Path

import click
import gguf
import numpy as np
import vocabulary
from checkpoint import Checkpoint, plain_errors
from config import Config, require
from gguf_file import ARCHITECTURES, LAYER_NAMES, NAMES
from weights import check_weights

PROBE = "It'S 12345 o'clock,\n\n  CamelCase/ (é)!\n/x  "
"""Each of the known splitters cuts it in its own way."""


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    config, weights = checkpoint.config, checkpoint.weights()
    require("architecture", config.architecture, ARCHITECTURES)
    if config.experts and (config.dense_layers or not config.renormalise):
        raise ValueError("in GGUF, a model with experts has them in every layer, and norm_topk_prob")
    check_weights(config, weights, "f32")
    file = gguf.GGUFWriter(path, config.architecture, use_temp_file=True)
    _add_sizes(file, config)
    _add_vocabulary(file, checkpoint)
    ours = {theirs: name for name, theirs in (NAMES | LAYER_NAMES).items()}
    for name in [*config.shapes(), *{"lm_head.weight"} & weights.keys()]:
        stem, kind = name.rsplit(".", 1)
        data, place = np.asarray(weights[name]), ""
        if stem not in ours:
            number, stem = stem.split(".", 3)[2:]
            place = f"blk.{number}."
        if config.architecture == "llama" and ours[stem] in ("attn_q", "attn_k"):  # Its pairs are neighbours there.
            data = data.reshape(-1, 2, config.head_size // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if data.ndim == 1 or ours[stem] == "ffn_gate_inp":
            data = data.astype(np.float32)
        bf16 = gguf.GGMLQuantizationType.BF16 if data.dtype.name == "bfloat16" else None
        file.add_tensor(f"{place}{ours[stem]}.{kind}", data.view(np.uint8) if bf16 else data, raw_dtype=bf16)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _add_sizes(file: gguf.GGUFWriter, config: Config) -> None:
    file.add_block_count(config.layers)
    file.add_context_length(config.positions)
    file.add_embedding_length(config.width)
    file.add_feed_forward_length(config.inner)
    file.add_head_count(config.heads)
    file.add_head_count_kv(config.kv_heads)
    file.add_key_length(config.head_size)
    file.add_value_length(config.head_size)
    file.add_layer_norm_rms_eps(config.eps)
    file.add_rope_freq_base(config.rope_theta)
    if len(config.rope_factors) > 1:
        file.add_tensor("rope_freqs.weight", np.array(config.rope_factors, np.float32))
    elif config.rope_factors != (1,):
        file.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        file.add_rope_scaling_factor(config.rope_factors[0])
    if config.experts:
        file.add_expert_count(config.experts)
        file.add_expert_used_count(config.experts_used)
        file.add_expert_feed_forward_length(config.expert_inner)


def _add_vocabulary(file: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer, source = checkpoint.tokenizer, checkpoint.source
    words = tokenizer.pre_tokenizer and tokenizer.pre_tokenizer.pre_tokenize_str(PROBE)
    known = [name for name in vocabulary.SPLITTERS if vocabulary.word_splitter(name).pre_tokenize_str(PROBE) == words]
    if not known:
        raise ValueError("only a byte-level BPE tokenizer of a known kind can be converted; use llama.cpp's converter")
    added, tokens, kinds = tokenizer.get_added_tokens_decoder(), range(checkpoint.config.vocabulary), gguf.TokenType
    texts = [tokenizer.id_to_token(token) for token in tokens]
    types = [kinds.UNUSED if text is None else kinds.NORMAL for text in texts]
    for token in added.keys() & tokens:
        types[token] = kinds.CONTROL if added[token].special else kinds.USER_DEFINED
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre(known[0])
    file.add_token_list([text or f"[PAD{token}]" for token, text in enumerate(texts)])
    file.add_token_types(types)
    file.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    if (bos := tokenizer.token_to_id(source.special_texts.get("bos_token", ""))) is not None:
        file.add_bos_token_id(bos)
    file.add_add_bos_token(bos is not None and tokenizer.encode("").ids == [bos])
    eos = tokenizer.token_to_id(source.special_texts.get("eos_token", ""))
    stops = dict.fromkeys(token for token in (eos, *checkpoint.config.stop_tokens) if token is not None)
    for add, token in zip((file.add_eos_token_id, file.add_eot_token_id, file.add_eom_token_id), stops, strict=False):
        add(token)
    if source.template:
        file.add_chat_template(source.template)


@click.command(help=__doc__)
@click.argument("name")
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
def main(name: str, path: Path) -> None:
    with plain_errors():
        checkpoint = Checkpoint(name)
        if not checkpoint.path.is_dir():
            raise ValueError(f"{name} is a GGUF file already")
        write_gguf(checkpoint, path)


if __name__ == "__main__":
    main()
