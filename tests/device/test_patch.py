"""`deg.patch` on small random models of each family. They are on the GPU if there is one, else on `reference`."""

import copy
import functools
import sys

import pytest
import torch
import transformers
from support import has_gpu

import deg

PLACE = "cuda" if has_gpu() else "cpu"

# transformers prefers these if they are installed. The original models should be plain torch, which is exact in f32.
sys.modules.update(fla=None, causal_conv1d=None)

COMMON = {
    "vocab_size": 61, "hidden_size": 24, "intermediate_size": 43, "num_hidden_layers": 2, "num_attention_heads": 3,
    "num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": None,
}  # fmt: skip
WINDOWED = ["sliding_attention", "full_attention"]
FAMILIES = {
    "llama": ("LlamaConfig", {"attention_bias": True}),
    "qwen3": ("Qwen3Config", {"head_dim": 8, "use_sliding_window": True, "sliding_window": 4, "layer_types": WINDOWED}),
    "qwen3.5": (
        "Qwen3_5TextConfig",
        {
            "head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1,
            "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 4,
        },
    ),
    "lfm2": ("Lfm2Config", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "gemma4": (
        "Gemma4TextConfig",
        {
            "num_hidden_layers": 4, "layer_types": WINDOWED * 2, "sliding_window": 4, "num_kv_shared_layers": 2,
            "head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 61,
            "final_logit_softcapping": 3.0,
        },
    ),
}  # fmt: skip

TOKENS = torch.randint(1, 61, (3, 11), generator=torch.Generator().manual_seed(0)).to(PLACE)
LENGTHS = (11, 7, 2)
RIGHT = torch.tensor([[1] * n + [0] * (11 - n) for n in LENGTHS], device=PLACE)
LEFT = RIGHT.flip(1)

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # whose convolutions would use TF32
        yield


@functools.cache
def model_of(family, dtype=torch.float32, **changes):
    name, settings = FAMILIES[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, name)(**COMMON | settings | changes))
    for weight in model.parameters():  # as made, norms are neutral and attention is nearly uniform
        weight += 0.2 * torch.randn_like(weight)
    return model.to(PLACE, dtype).eval()


def logits_of(model, tokens=TOKENS, mask=None, **more):
    return model(tokens, attention_mask=mask, **more).logits


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)


def generated(model, **options):
    return model.generate(
        TOKENS, attention_mask=LEFT, max_new_tokens=3, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip


@every_family
def test_a_patched_model_agrees_with_the_original_and_undoing_restores_it(family):
    model = model_of(family)
    want, attributes = logits_of(model), [dict(vars(module)) for module in model.modules()]
    with deg.patch(model) as patch:
        got = logits_of(model)
    assert_close(got, want)
    assert not torch.equal(got, want)
    assert all(kind.endswith("Embedding") for kind in patch.left.values())
    assert [vars(module) for module in model.modules()] == attributes
    assert torch.equal(logits_of(model), want)


@every_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_logits_have_the_same_bits_alone_and_in_a_padded_batch(family, dtype):
    model = model_of(family, dtype, **{"conv_bias": True} if family == "lfm2" else {})
    with deg.patch(model):
        for mask in (LEFT, RIGHT):
            batch = logits_of(model, mask=mask)
            for row, real in enumerate(mask.bool()):
                assert torch.equal(batch[row, real], logits_of(model, TOKENS[row, real][None])[0])


@every_family
def test_generation_agrees_with_the_original_and_has_the_bits_of_one_pass(family):
    model = model_of(family)
    want = generated(model)
    with deg.patch(model):
        got = generated(model)
        at_once = logits_of(model, got.sequences[:, :-1], torch.nn.functional.pad(LEFT, (0, 2), value=1))
    assert_close(got.logits, want.logits)
    assert torch.equal(torch.stack(got.logits, dim=1), at_once[:, -3:])


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_static_cache_gives_the_bits_of_a_dynamic_one(family):
    model = model_of(family)
    with deg.patch(model):
        static = generated(model, cache_implementation="static", disable_compile=True)
        assert torch.equal(torch.stack(static.logits), torch.stack(generated(model).logits))


@pytest.mark.skipif(not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="an older transformers")
def test_speculative_decoding_takes_back_recurrent_states():
    model, prompt = model_of("qwen3.5"), torch.arange(1, 61, device=PLACE).repeat(2)[None, :70]
    with deg.patch(model):
        want = model.generate(prompt, max_new_tokens=4, do_sample=False)
        assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False, prompt_lookup_num_tokens=2), want)


@pytest.mark.parametrize("kind", ["gaps", "packed", "additive"])
def test_masks_that_are_not_plain_padding_are_respected(kind):
    model, real = model_of("qwen3"), torch.ones_like(LEFT)
    if kind == "gaps":
        real[1, 3:6] = 0
        inputs = {"mask": real, "position_ids": real.cumsum(1) - 1}
    elif kind == "packed":
        inputs = {"position_ids": torch.arange(11, device=PLACE)[None] % 6, "use_cache": False}
    else:
        inputs = {"mask": torch.randn(3, 1, 11, 11, device=PLACE)}
    want = logits_of(model, **inputs)
    with deg.patch(model):
        assert_close(logits_of(model, **inputs)[real.bool()], want[real.bool()])


def test_it_runs_on_a_backend_asked_for_by_name(monkeypatch):
    model = model_of("qwen3.5")
    want = logits_of(model)
    monkeypatch.setenv("DEG_BACKEND", "none")  # so that a call which forgot the backend fails
    with deg.patch(model, backend="vulkan"):
        batch = logits_of(model, mask=LEFT)
        assert torch.equal(batch[1, -7:], logits_of(model, TOKENS[1:2, -7:])[0])
    assert_close(batch[0], want[0])


def test_a_patched_model_compiles_whole():
    model = model_of("llama")
    with deg.patch(model):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_close(logits_of(compiled, mask=LEFT)[LEFT.bool()], logits_of(model, mask=LEFT)[LEFT.bool()])


def test_the_report_says_what_was_swapped_and_what_was_left():
    with deg.patch(model_of("lfm2")) as patch:
        assert patch.swapped["model.layers.0.conv"] == "causal_conv"
        assert str(patch) == (
            "swapped in: 13 linear, 7 rms_norm_llama, 2 gated MLP, 1 causal_conv, 1 cached_attention\n"
            "left to torch: 1 Embedding, 1 Lfm2RotaryEmbedding"
        )


def test_a_twin_with_the_same_configuration_is_untouched_and_a_copy_has_its_own_weights():
    model = model_of("llama")
    twin = type(model)(model.config).to(PLACE).eval()
    want = logits_of(twin)
    with deg.patch(model):
        assert torch.equal(logits_of(twin), want)
        duplicate = copy.deepcopy(model)
    duplicate.load_state_dict(twin.state_dict())
    assert_close(logits_of(duplicate), want)


def test_a_backward_pass_is_refused():
    model = model_of("gemma4")
    with deg.patch(model), torch.enable_grad(), pytest.raises(deg.BackendError, match="no backward pass"):
        model(TOKENS, labels=TOKENS).loss.backward()


def test_what_cannot_be_patched_is_refused_and_left_as_it_was():
    model = model_of("llama")
    with pytest.raises(deg.ArgumentError, match=r"knows the models of Llama, .* but was given a Linear"):
        deg.patch(torch.nn.Linear(2, 2))
    with pytest.raises(deg.ArgumentError, match="but has f64 weights"):
        deg.patch(model_of("llama", torch.float64))
    with pytest.raises(deg.BackendError, match="Did you mean `vulkan`"):
        deg.patch(model, backend="vulcan")
    with deg.patch(model), pytest.raises(deg.ArgumentError, match="already patched"):
        deg.patch(model)
