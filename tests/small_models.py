"""Small random models of transformers' families, for the tests of `deg.patch`. They are on the GPU if there is one."""

import os
import sys

import pytest
import torch
import transformers
from support import has_gpu

PLACE = "cuda" if has_gpu() else "cpu"
IS_THOROUGH = os.environ.get("DEG_TEST_FAMILIES") == "all"

# transformers prefers these if they are installed. The original models should be plain torch, which is exact in f32.
sys.modules.update(fla=None, causal_conv1d=None)

COMMON = {
    "vocab_size": 61, "hidden_size": 24, "intermediate_size": 43, "num_hidden_layers": 2, "num_attention_heads": 3,
    "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
WINDOWED = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
DELTA = {
    "head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1,
    "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 4,
}  # fmt: skip
FAMILIES = {
    "llama": {"attention_bias": True},
    "qwen2": {},
    "qwen3": WINDOWED | {"use_sliding_window": True},
    "mistral": {"sliding_window": 4},
    "phi3": {},
    "gemma3_text": WINDOWED | {"final_logit_softcapping": 3.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "qwen3_moe": EXPERTS,
    "mixtral": LOCAL_EXPERTS,
    "gpt_oss": WINDOWED | LOCAL_EXPERTS | {"intermediate_size": 20},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "qwen3_5_text": DELTA,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "gemma4_text": WINDOWED | {
        "num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2,
        "global_head_dim": 16, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 61,
        "final_logit_softcapping": 3.0,
    },
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "cohere": {"use_qk_norm": True},
    "gpt_neox": {},
    "starcoder2": {"sliding_window": 4, "residual_dropout": 0.0},
    "opt": {"ffn_dim": 43, "word_embed_proj_dim": 24, "dropout": 0.0},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 19},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 19},
    "deepseek_v3": {
        "num_key_value_heads": 3, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2,
        "moe_intermediate_size": 12, "first_k_dense_replace": 1, "kv_lora_rank": 10, "q_lora_rank": 14,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6,
    },
}  # fmt: skip
"""By transformers' name for each, with the settings that bring out what is particular to it."""

UNPROMISED = {
    "mpt": {},
    "mamba": {"state_size": 4},
}
"""Families with layers that deg has no kernel for."""

TOKENS = torch.randint(1, 61, (3, 11), generator=torch.Generator().manual_seed(0)).to(PLACE)
RIGHT = torch.tensor([[1] * n + [0] * (11 - n) for n in (11, 7, 2)], device=PLACE)
LEFT = RIGHT.flip(1)

LENGTHS = (5, 1, 3, 2)
"""Of the sequences that the first row of tokens is, when it is packed."""


def some(*usual):
    """These families, or with DEG_TEST_FAMILIES=all, every one."""
    return pytest.mark.parametrize("family", FAMILIES if IS_THOROUGH else usual)


def with_lora(model, **settings):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings)
    return peft.get_peft_model(model, config).eval()


def model_of(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | (FAMILIES | UNPROMISED)[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():  # as made, norms are neutral and attention is nearly uniform
            weight += 0.2 * torch.randn_like(weight)
    return model.to(PLACE, dtype).eval()


def logits_of(model, tokens=TOKENS, mask=None, **more):
    return model(tokens, attention_mask=mask, **more).logits


def packing(*ways):
    """The keywords that describe `LENGTHS`, as transformers' collator gives them."""
    lengths = torch.tensor(LENGTHS, device=PLACE)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    keywords = {
        "positions": {"position_ids": torch.cat([torch.arange(n, device=PLACE) for n in LENGTHS])[None]},
        "numbers": {"seq_idx": torch.arange(len(LENGTHS), device=PLACE).repeat_interleave(lengths).int()[None]},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 5, "max_length_k": 5},
    }
    return {name: value for way in ways for name, value in keywords[way].items()}


def one_by_one(model):
    return torch.cat([logits_of(model, one) for one in TOKENS[:1].split(LENGTHS, dim=1)], dim=1)


def assert_close(got, want, tolerance=2e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
