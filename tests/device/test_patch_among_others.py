"""A patched model among peft's adapters, accelerate's hooks, copies and files. `undo` takes back just the patch."""

import copy
import subprocess
import sys

import accelerate
import pytest
import torch
import transformers
from small_models import PLACE, TOKENS, assert_close, logits_of, model_of, with_lora

import deg


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def is_untouched(model):
    return not any("deg" in f"{name} {type(one)}" for module in model.modules() for name, one in vars(module).items())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_dora": True}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_an_adapter_added_after_the_patch_is_patched_too(family, settings):
    want, model = logits_of(with_lora(model_of(family), **settings)), model_of(family)
    with deg.patch(model) as patch:
        adapted = with_lora(model, **settings)
        got = logits_of(adapted)
        assert torch.equal(got[1:2, :1], logits_of(adapted, TOKENS[1:2, :1]))
        assert patch.swapped["model.layers.0.self_attn.q_proj.lora_A.default"] == "linear"
        assert not patch.risks
    assert_close(got, want)


def test_a_layer_that_is_replaced_while_patched_is_patched_too():
    model = model_of("llama")
    with deg.patch(model) as patch:
        old, model.lm_head = model.lm_head, torch.nn.Linear(24, 5, device=PLACE)
        assert torch.equal(logits_of(model)[1:2, :1], logits_of(model, TOKENS[1:2, :1]))
        assert patch.swapped["lm_head"] == "linear"
    assert is_untouched(model)
    assert is_untouched(old)


def test_undo_reaches_copied_layers_wherever_they_are():
    model, x = model_of("llama"), torch.randn(40, 24, device=PLACE)
    want = model.lm_head(x)
    with deg.patch(model):
        aside = copy.deepcopy(model.lm_head)
        adapted = with_lora(model, modules_to_save=["lm_head", "norm"])
        assert not torch.equal(aside(x), want)
    assert is_untouched(adapted)
    assert torch.equal(aside(x), want)


def test_a_twin_with_the_same_configuration_is_untouched_and_a_copy_has_its_own_patch():
    model = model_of("llama")
    twin = type(model)(model.config).to(PLACE).eval()
    want = logits_of(twin)
    with deg.patch(model):
        assert torch.equal(logits_of(twin), want)
        duplicate = copy.deepcopy(model)
    duplicate.load_state_dict(twin.state_dict())
    assert_close(logits_of(duplicate), want)
    assert not torch.equal(logits_of(duplicate), want)
    duplicate.deg_patch.undo()
    assert torch.equal(logits_of(duplicate), want)


def test_undo_keeps_changes_to_the_configuration():
    model = model_of("llama")
    config, attention = model.config, model.config._attn_implementation
    with deg.patch(model):
        model.resize_token_embeddings(70, mean_resizing=False)
        model.config.rope_parameters["rope_theta"] = 5.0
        config.use_cache = False
    assert logits_of(model).shape[-1] == 70
    assert model.config is model.model.layers[0].self_attn.config is config
    assert (config.vocab_size, config.rope_parameters["rope_theta"], config.use_cache) == (70, 5.0, False)
    assert config._attn_implementation == attention


def test_a_saved_model_runs_in_another_process(tmp_path):
    model = model_of("qwen3_next")
    with deg.patch(model):
        want = logits_of(model)
        torch.save((model, TOKENS), tmp_path / "model.pt")
        model.save_pretrained(tmp_path)
    assert "deg" not in (tmp_path / "config.json").read_text()
    script = """
import sys, torch
sys.modules.update(fla=None, causal_conv1d=None)
model, tokens = torch.load("model.pt", weights_only=False)
torch.save(model(tokens).logits.detach(), "logits.pt")
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-2000:]
    assert torch.equal(torch.load(tmp_path / "logits.pt"), want)


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_offloaded_weights_are_loaded_and_undo_keeps_the_hooks(family, when):
    model = model_of(family)
    original = logits_of(model)
    with deg.patch(model):
        want = logits_of(model)
    if when == "before":
        accelerate.cpu_offload(model, torch.device(PLACE))
    with deg.patch(model):
        if when == "after":
            accelerate.cpu_offload(model, torch.device(PLACE))
        assert torch.equal(logits_of(model), want)
    assert torch.equal(logits_of(model), original)
    assert is_untouched(model)


def test_undo_keeps_a_wrapper_that_holds_the_patched_forward():
    model, calls = model_of("llama"), []
    want = logits_of(model)
    with deg.patch(model):
        inner = model.lm_head.forward
        model.lm_head.forward = lambda x: calls.append(x) or inner(x)
    assert torch.equal(logits_of(model), want)
    assert len(calls) == 1


def test_accelerate_can_add_autocast_and_take_it_off_again(monkeypatch):
    model = model_of("llama").model
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    with deg.patch(model):
        want, accelerator = model(TOKENS)[0], accelerate.Accelerator(mixed_precision="bf16")
        prepared = accelerator.prepare(model)
        assert not torch.equal(prepared(TOKENS)[0], want)
        assert torch.equal(accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)(TOKENS)[0], want)
    assert_close(model(TOKENS)[0], want)


def test_a_loaded_model_stays_patched_when_it_starts_to_train(tmp_path):
    """With the `kernels` package installed, `train()` and `eval()` set the `forward` of every norm anew."""
    model_of("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(PLACE)
    uses_kernels = model.use_kernels
    with deg.patch(model) as patch:
        want = logits_of(model)
        assert torch.equal(logits_of(model.train()), want)
        assert torch.equal(logits_of(model.eval()), want)
        assert not patch.risks
    assert model.use_kernels == uses_kernels


def test_a_forward_that_is_taken_away_comes_back_and_one_that_is_replaced_is_named():
    model = model_of("llama")
    with deg.patch(model) as patch:
        want = logits_of(model)
        del model.model.norm.forward
        assert torch.equal(logits_of(model), want)
        model.lm_head.forward = replacement = lambda x: x @ model.lm_head.weight.T
        assert torch.equal(logits_of(model), want)
        assert patch.risks == {"lm_head": "has a `forward` that other code has set"}
    assert model.lm_head.forward is replacement


def test_continuous_batching_is_refused_before_it_starts():
    model, settings = model_of("llama"), transformers.GenerationConfig(max_new_tokens=3)
    with deg.patch(model), pytest.raises(deg.ArgumentError, match="continuous batching takes only transformers' own"):
        model.generate_batch([[5, 6, 7, 8], [3, 4]], settings)
