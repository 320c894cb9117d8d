"""What `deg.patch` makes of modules that it has never seen, and whether it tells the truth about them."""

import pytest
import torch
from small_models import PLACE, TOKENS, assert_close, logits_of, model_of
from support import load_text
from torch import nn
from torch.nn import functional

import deg

NORM, MLP = "model.layers.1.input_layernorm", "model.layers.1.mlp"

MINE = load_text("""
    @kernel(batch=R)
    def standardised(x: T[*R, C], w: W[C], *, y: out(T[*R, C])):
        centred[r, c] = x[r, c] - mean(x[r, j] for j in C)
        y[r, c] = w[c] * x[r, c] * rsqrt(mean(centred[r, j] ** 2 for j in C))
""")


class Custom(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.weight, self.tiny = formula, nn.Parameter(torch.linspace(0.5, 1.5, 24)), 1e-3

    def forward(self, x):
        return self.formula(self, x)


def llama_with(formula):
    model = model_of("llama")
    model.set_submodule(NORM, Custom(formula).to(PLACE))
    return model


def unit(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("formula", "kernels"),
    [
        (lambda m, x: (m.weight * unit(x.float(), m.tiny)).to(x.dtype), "rms_norm"),
        (lambda m, x: m.weight * unit(x.float(), m.tiny).to(x.dtype), "rms_norm_llama"),
        (lambda m, x: (1 + m.weight) * unit(x, m.tiny), "rms_norm_qwen"),
        (lambda m, x: m.weight * unit(x - x.mean(-1, keepdim=True), m.tiny), "layer_norm"),
        # Each of these is nearly a known norm.
        (lambda m, x: m.weight * unit(x, 2 * m.tiny), "row_sum"),
        (lambda m, x: m.weight * unit(x.clamp(-100, 100), m.tiny), "row_sum"),
        (lambda m, x: m.weight * unit(x.unflatten(-1, (2, 12)), m.tiny).flatten(-2), "row_sum"),
        (lambda m, x: functional.mish(functional.normalize(x, dim=-1) * 5) ** 3, "row_sum"),
        (lambda m, x: (x @ m.weight.outer(m.weight.cos())).log_softmax(-1), "linear_by_columns, log_softmax"),
        (lambda m, x: x - x.topk(3, largest=False).values[..., -1:], "route"),
    ],
)
def test_a_module_is_known_by_what_it_computes(formula, kernels):
    model = llama_with(formula)
    want = logits_of(model)
    with deg.patch(model) as patch:
        got = logits_of(model)
        assert torch.equal(got[1, :1], logits_of(model, TOKENS[1:2, :1])[0])
        assert (patch.swapped[NORM], patch.risks) == (kernels, {})
    assert_close(got, want)


def test_a_class_that_only_has_a_familiar_name_keeps_its_own_maths():
    model = model_of("llama")
    mlp = model.get_submodule(MLP)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    mlp.__class__ = type("LlamaMLP", (type(mlp),), {"forward": forward})
    with deg.patch(model) as patch:
        assert MLP not in patch.swapped
        assert patch.swapped["model.layers.0.mlp"] == "gated MLP"


@pytest.mark.parametrize(
    ("formula", "reason", "run"),
    [
        (lambda m, x: x - x.mean(0), "takes `mean` across tokens or rows", "in a batch"),
        (lambda m, x: x / x.abs().max(), "takes `max` across tokens or rows", "in a batch"),
        (lambda m, x: x.cumsum(1), "calls torch's `cumsum`", "padded on the left"),
    ],
)
def test_what_could_move_a_bit_is_named_and_the_check_finds_it(formula, reason, run):
    model = llama_with(formula).train()
    model.get_input_embeddings().weight[0] = 1
    with deg.patch(model) as patch:
        assert patch.left[NORM].startswith(f"Custom: {reason}")
        assert list(patch.risks) == [NORM]
        assert f"could move a bit: Custom: {reason}" in str(patch)
        verdict = patch.check()
    assert (bool(verdict), verdict.module, verdict.failed) == (False, NORM, run)
    assert model.training
    assert not any(module._forward_hooks for module in model.modules())


def test_the_check_blames_the_module_that_passes_a_changed_input():
    model = model_of("llama")
    mlp = model.get_submodule(MLP)
    mlp.forward = lambda x: mlp.down_proj(mlp.up_proj(x * (1.001 if x.shape[1] == 1 else 1)))
    with deg.patch(model) as patch:
        verdict = patch.check([5, 9, 2, 7, 7])
        with pytest.raises(deg.ArgumentError, match="should be one sequence"):
            patch.check(TOKENS)
    assert repr(verdict).startswith(f"`{MLP}` is the first to differ, by ")
    assert verdict.failed == "decoded"


@pytest.mark.parametrize(
    ("family", "changes", "name", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "model.rotary_emb", "longest sequence"),
        ("gpt2", {"resid_pdrop": 0.1}, "transformer.h.0.mlp.dropout", "random in training"),
        ("mamba", {}, "backbone.layers.0.mixer", "torch's `conv1d`"),
        ("mpt", {}, "transformer.blocks.0.attn", "across tokens"),
    ],
)
def test_what_transformers_own_models_leave_is_named(family, changes, name, reason):
    with deg.patch(model_of(family, **changes)) as patch:
        assert reason in patch.left[name]


def test_another_attention_chosen_later_is_named_and_kept():
    model = model_of("llama")
    with deg.patch(model) as patch:
        model.set_attn_implementation("eager")
        assert "`eager` attention" in patch.left["model.layers.0.self_attn"]
    assert model.config._attn_implementation == "eager"


def test_a_users_kernel_stands_in_for_their_module_and_trains():
    def formula(x, w):
        return w * x / x.std(-1, keepdim=True, correction=0)

    def standardise(module, x, backend):
        return MINE.standardised.with_backward(like=formula)(x, module.weight, backend=backend)

    model = llama_with(lambda m, x: formula(x, m.weight))
    weight = model.get_submodule(NORM).weight
    with deg.patch(model) as patch:
        assert "`std`" in patch.risks[NORM]
    with torch.enable_grad():
        want = torch.autograd.grad(logits_of(model).sum(), weight)
        with deg.patch(model, layers={Custom: standardise}) as patch:
            assert (patch.swapped[NORM], patch.risks) == ("standardise", {})
            assert_close(torch.autograd.grad(logits_of(model).sum(), weight), want, 1e-3)
            assert patch.check()


def test_the_report_says_what_was_swapped_and_what_was_left():
    with deg.patch(model_of("lfm2")) as patch:
        assert patch.swapped["model.layers.0.conv"] == "causal_conv"
        assert str(patch) == (
            "swapped in: 13 linear, 7 rms_norm_llama, 2 gated MLP, 1 causal_conv, 1 cached_attention\n"
            "left to torch: 1 Embedding, 1 Lfm2RotaryEmbedding"
        )


def test_what_cannot_be_patched_is_refused_and_left_as_it_was():
    model = model_of("llama")
    model.get_submodule(MLP).down_proj.double()
    attributes, noise = [dict(vars(module)) for module in model.modules()], torch.get_rng_state()
    with pytest.raises(
        deg.ArgumentError, match=rf"`{MLP}.down_proj` should be in f32, f16 or bf16, but has f64 weights"
    ):
        deg.patch(model)
    assert [vars(module) for module in model.modules()] == attributes
    assert torch.equal(torch.get_rng_state(), noise)
    with pytest.raises(deg.ArgumentError, match=r"takes a transformers model, .* but was given a Linear"):
        deg.patch(nn.Linear(2, 2))
    with pytest.raises(deg.BackendError, match="Did you mean `vulkan`"):
        deg.patch(model.float(), backend="vulcan")
    with pytest.raises(deg.ArgumentError, match="should map a module's class to a function"):
        deg.patch(model, layers={"Custom": print})
    with deg.patch(model), pytest.raises(deg.ArgumentError, match="already patched"):
        deg.patch(model.model)
