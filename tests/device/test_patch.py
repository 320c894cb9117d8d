"""`deg.patch` on small random models. They are on the GPU if there is one, else on `reference`.

DEG_TEST_FAMILIES=all gives each test every family and backend, which takes some minutes.
"""

import json
from pathlib import Path

import pytest
import torch
import transformers
from small_models import (
    COMMON,
    FAMILIES,
    IS_THOROUGH,
    LEFT,
    LENGTHS,
    PLACE,
    RIGHT,
    TOKENS,
    assert_close,
    logits_of,
    model_of,
    one_by_one,
    packing,
    some,
)
from support import COMPILED_BACKENDS

import deg

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # whose convolutions would use TF32
        yield


def generated(model, **options):
    return model.generate(
        TOKENS, attention_mask=LEFT, max_new_tokens=3, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip


def kernels_in(action):
    with deg.trace("calls.json"):
        result = action()
    return result, {variant["kernel"] for variant in json.loads(Path("calls.json").read_text())["calls"]}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_agrees_with_the_original_and_undoing_restores_it(family):
    model = model_of(family)
    want, attributes = logits_of(model), [dict(vars(module)) for module in model.modules()]
    with deg.patch(model) as patch:
        got = logits_of(model)
        assert not patch.risks
        assert "masked_attention" not in patch.swapped.values()
    assert_close(got, want)
    assert not torch.equal(got, want)
    assert all(kind.endswith(("Embedding", "Dropout", "ReLU")) for kind in patch.left.values())
    assert [vars(module) for module in model.modules()] == attributes
    assert torch.equal(logits_of(model), want)


@some("gpt_oss", "qwen3_next", "deepseek_v3", "gemma4_text")
def test_every_module_has_the_same_bits_however_a_sequence_is_run(family):
    with deg.patch(model_of(family)) as patch:
        verdict = patch.check()
    assert verdict, verdict
    assert verdict.passed == ("in a batch", "padded on the right", "padded on the left", "packed", "decoded")


@some("lfm2", "qwen3_moe", "gpt2")
def test_logits_have_the_same_bits_alone_and_in_a_padded_batch(family):
    model = model_of(family, torch.bfloat16, **{"conv_bias": True} if family == "lfm2" else {})
    with deg.patch(model):
        for mask in (LEFT, RIGHT):
            batch = logits_of(model, mask=mask)
            for row, real in enumerate(mask.bool()):
                assert torch.equal(batch[row, real], logits_of(model, TOKENS[row, real][None])[0])


@pytest.mark.parametrize("name", COMPILED_BACKENDS if IS_THOROUGH or PLACE == "cuda" else ["vulkan"])
@some("qwen2")
def test_the_promise_holds_on_a_backend_asked_for_by_name(family, name, monkeypatch):
    model = model_of(family)
    want = logits_of(model)
    monkeypatch.setenv("DEG_BACKEND", "none")  # so that a call which forgot the backend fails
    with deg.patch(model, backend=name) as patch:
        assert_close(logits_of(model), want)
        verdict = patch.check()
    assert verdict, verdict


@some("qwen3_5_text", "lfm2", "gemma4_text", "mixtral")
def test_generation_agrees_with_the_original_and_has_the_bits_of_one_pass(family):
    model = model_of(family)
    want = generated(model)
    with deg.patch(model):
        got = generated(model)
        at_once = logits_of(model, got.sequences[:, :-1], torch.nn.functional.pad(LEFT, (0, 2), value=1))
    assert_close(got.logits, want.logits)
    assert torch.equal(torch.stack(got.logits, dim=1), at_once[:, -3:])


@some("mistral", "qwen3_5_text")
def test_a_static_cache_gives_the_bits_of_a_dynamic_one(family):
    model = model_of(family)
    with deg.patch(model):
        static = generated(model, cache_implementation="static", disable_compile=True)
        assert torch.equal(torch.stack(static.logits), torch.stack(generated(model).logits))


@pytest.mark.skipif(not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="an older transformers")
def test_speculative_decoding_takes_back_recurrent_states():
    model, prompt = model_of("qwen3_5_text"), torch.arange(1, 61, device=PLACE).repeat(2)[None, :70]
    with deg.patch(model):
        want = model.generate(prompt, max_new_tokens=4, do_sample=False)
        assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False, prompt_lookup_num_tokens=2), want)


@pytest.mark.parametrize("kind", ["gaps", "additive", "int32", "uint8"])
def test_masks_that_are_not_plain_padding_are_respected(kind):
    model, real = model_of("qwen3"), torch.ones_like(LEFT)
    if kind == "gaps":
        real[1, 3:6] = 0
        inputs = {"mask": real, "position_ids": real.cumsum(1) - 1}
    elif kind == "additive":
        inputs = {"mask": torch.randn(3, 1, 11, 11, device=PLACE)}
    else:
        inputs = {"mask": torch.ones(3, 1, 11, 11, dtype=torch.bool, device=PLACE).tril().triu(-6)}
    want = logits_of(model, **inputs)
    if "int" in kind:
        inputs["mask"] = inputs["mask"].to(getattr(torch, kind))
    with deg.patch(model):
        assert_close(logits_of(model, **inputs)[real.bool()], want[real.bool()])


@pytest.mark.parametrize("way", ["positions", "numbers", "offsets"])
def test_packed_sequences_take_the_ragged_kernels_however_they_are_described(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("qwen3_5_text")
    with deg.patch(model):
        got, kernels = kernels_in(lambda: logits_of(model, TOKENS[:1], **packing(way)))
        assert torch.equal(got, one_by_one(model))
    assert {"ragged_attention", "ragged_conv", "ragged_delta_rule"} <= kernels
    assert "masked_attention" not in kernels


@some("lfm2", "mistral")
def test_several_rows_may_be_packed_and_end_in_padding(family):
    model, numbers = model_of(family), packing("numbers")["seq_idx"]
    mask, rows = torch.ones_like(TOKENS[:2]), torch.cat([numbers, torch.zeros_like(numbers)])
    mask[1, 8:] = 0
    with deg.patch(model):
        got = logits_of(model, TOKENS[:2], mask, seq_idx=rows)
        assert torch.equal(got[:1], one_by_one(model))
        assert torch.equal(got[1:, :8], logits_of(model, TOKENS[1:2, :8]))


@pytest.mark.parametrize("family", ["mamba", "mpt"])
def test_packed_sequences_stay_apart_in_layers_that_are_left_to_torch(family):
    model = model_of(family)
    want = one_by_one(model)
    with deg.patch(model):
        assert_close(logits_of(model, TOKENS[:1], **packing("positions")), want)


def test_a_packing_that_makes_no_sense_is_refused():
    model, offsets = model_of("llama"), torch.tensor([0, 7, 5, sum(LENGTHS)])
    with deg.patch(model):
        with pytest.raises(deg.ArgumentError, match=r"should rise from 0 to 11, but is \[0, 7, 5, 11\]"):
            model(TOKENS[:1], cu_seq_lens_q=offsets)
        with pytest.raises(deg.ArgumentError, match="`seq_idx` should have the shape"):
            model(TOKENS, **packing("numbers"))
        with pytest.raises(deg.ArgumentError, match="a cache holds one sequence a row"):
            model(TOKENS[:1], None, None, transformers.DynamicCache(), **packing("numbers"))


@some("qwen3_5_text", "mixtral", "gpt2")
def test_autocast_is_followed(family):
    model = model_of(family)
    with torch.autocast(PLACE, torch.bfloat16):
        want = logits_of(model)
        with deg.patch(model):
            got = logits_of(model)
            assert torch.equal(got[1:2, :5], logits_of(model, TOKENS[1:2, :5]))
    assert got.dtype == want.dtype
    assert (got - want).norm() < 0.08 * want.norm()


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_models_with_an_encoder_are_patched_too(kind):
    sizes = {"vocab_size": 61, "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3}
    sizes |= {"intermediate_size": 43} if kind == "bert" else {"d_ff": 43, "d_kv": 8, "num_decoder_layers": 1}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).to(PLACE).eval()
    given = {"attention_mask": RIGHT} | ({"decoder_input_ids": TOKENS[:, :4]} if kind == "t5" else {})
    want = model(TOKENS, **given).last_hidden_state
    with deg.patch(model) as patch:
        assert_close(model(TOKENS, **given).last_hidden_state, want)
        assert patch.check()


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_the_text_model_within_a_multimodal_one_is_patched_and_its_tower_is_named(kind):
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if kind == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 24}
    text = COMMON | FAMILIES[f"{kind}_text"]
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).to(PLACE).eval()
    want = generated(model).logits
    with deg.patch(model) as patch:
        assert_close(generated(model).logits, want)
        assert list(patch.risks.values()) == ["does not run for text, so it is left whole"]
        verdict = patch.check()
    assert verdict, verdict


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "qwen3_5_text"])
def test_a_forward_pass_without_padding_never_waits_for_the_gpu(family):
    model = model_of(family, torch.bfloat16)
    with deg.patch(model):
        want = logits_of(model, use_cache=False)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = logits_of(model, use_cache=False)
        graph.replay()
    assert torch.equal(got, want)
