"""Gradients: of a patched model against the original's, and of a user's kernel."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from small_models import LEFT, LENGTHS, PLACE, TOKENS, logits_of, model_of, packing, some, with_lora
from support import ROOT, load_text

import deg

WEIGHTS = torch.randn(3, 11, 61, generator=torch.Generator().manual_seed(0)).to(PLACE)

slow = pytest.mark.skipif(not os.environ.get("DEG_TEST_SLOW"), reason="takes a while; set DEG_TEST_SLOW=1")

MINE = load_text("""
    @kernel(batch=R)
    def gated(x: T[*R, C], gate: T[*R, C], by: f32 = 1, *, y: out(T[*R, C]), size: out(f32[*R]) = None):
        y[r, c] = by * x[r, c] * sigmoid(gate[r, c])
        size[r] = sum(x[r, c] ** 2 for c in C)
""")


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=False):
        yield


def gradients(model, logits, weights=WEIGHTS):
    model.zero_grad()
    (logits.float() * weights[: len(logits), : logits.shape[1]]).sum().backward()
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def assert_same_gradients(got, want, tolerance=1e-3):
    """Some are 0 but for rounding, as that of the keys' bias is."""
    assert got.keys() == want.keys()
    floor = 1e-3 * max(one.norm() for one in want.values())
    errors = {name: float((got[name] - one).norm() / (one.norm() + floor)) for name, one in want.items()}
    assert not {name: error for name, error in errors.items() if not error < tolerance}


@some(
    "llama",
    "phi3",
    "gemma3_text",
    "olmo2",
    "qwen3_moe",
    "gpt_oss",
    "gpt2",
    "lfm2",
    "qwen3_next",
    "deepseek_v3",
    "gemma2",
)
def test_gradients_are_the_originals_and_the_forward_pass_keeps_its_bits(family):
    model = model_of(family).train()
    want = gradients(model, logits_of(model))
    with deg.patch(model):
        logits = logits_of(model)
        assert_same_gradients(gradients(model, logits), want)
        with torch.no_grad():
            assert torch.equal(logits_of(model, TOKENS[:1, :3]), logits[:1, :3])


@some("qwen3", "gpt_oss", "qwen3_5_text")
def test_padding_gets_no_gradient_and_gives_no_nan(family):
    model, weights = model_of(family).train(), WEIGHTS * LEFT[..., None]
    given = {"mask": LEFT, "position_ids": (LEFT.cumsum(1) - 1).clamp(min=0)}
    want = gradients(model, logits_of(model, **given), weights)
    with deg.patch(model):
        assert_same_gradients(gradients(model, logits_of(model, mask=LEFT), weights), want)


@some("gpt_oss", "qwen3_5_text")
@pytest.mark.parametrize("reentrant", [False, True])
def test_packed_sequences_train_under_checkpointing(family, reentrant):
    model = model_of(family).train()
    apart = torch.cat([logits_of(model, one) for one in TOKENS[:1].split(LENGTHS, dim=1)], dim=1)
    want = gradients(model, apart)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with deg.patch(model):
        assert_same_gradients(gradients(model, logits_of(model, TOKENS[:1], **packing("positions"))), want)


def test_the_delta_rule_has_gradients_across_its_chunks():
    model, tokens = model_of("qwen3_5_text").train(), TOKENS.flatten().repeat(3)[None, :70]
    weights = WEIGHTS.flatten(0, 1).repeat(3, 1)[None]
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)  # so that the state lasts
    want = gradients(model, logits_of(model, tokens), weights)
    with deg.patch(model):
        assert_same_gradients(gradients(model, logits_of(model, tokens), weights), want)


@some("qwen3", "gpt2")
@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_lora_trains_in_half_precision_under_checkpointing(family, precision):
    """Both models round, so each is measured against the one in f32."""

    def trained(dtype, autocast, patched):
        model = with_lora(model_of(family, dtype), fan_in_fan_out=family == "gpt2").train()
        model.gradient_checkpointing_enable()
        if patched:
            deg.patch(model)
        with torch.autocast(PLACE, torch.bfloat16, enabled=autocast):
            logits = logits_of(model)
        return torch.cat([one.flatten() for one in gradients(model, logits).values()])

    exact, settings = trained(torch.float32, False, False), (torch.bfloat16, False)
    settings = settings if precision == "bf16" else (torch.float32, True)
    assert (trained(*settings, True) - exact).norm() < 2 * (trained(*settings, False) - exact).norm()


def test_attention_dropout_is_applied_in_training_and_named():
    model = model_of("gpt2", attn_pdrop=0.5)
    with deg.patch(model) as patch:
        assert "random in training" in patch.risks["transformer.h.0.attn.attn_dropout"]
        first, second = logits_of(model.train()), logits_of(model)
        assert not torch.equal(first, second)
        assert all(one.isfinite().all() for one in gradients(model, first).values())


def test_training_saves_no_more_than_the_original_does():
    def saved(model):
        sizes = {}

        def keep(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logits = logits_of(model, use_cache=False)
        return logits, sum(sizes.values())

    for model in (model_of("llama", torch.bfloat16), model_of("qwen3_moe", torch.bfloat16)):
        _, want = saved(model.train())
        with deg.patch(model):
            assert saved(model)[1] <= want


def test_a_patched_model_compiles_whole_and_trains():
    model, weights = model_of("llama", num_hidden_layers=1).train(), WEIGHTS * LEFT[..., None]
    want = gradients(model, logits_of(model, mask=LEFT, position_ids=(LEFT.cumsum(1) - 1).clamp(min=0)), weights)
    with deg.patch(model):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        assert_same_gradients(gradients(model, logits_of(compiled, mask=LEFT), weights), want)


@slow
def test_ddp_and_fsdp_give_the_gradients_of_one_process(tmp_path):
    script = ROOT / "tests" / "two_trainers.py"
    run = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.count("agrees") == 12


def test_the_example_scores_what_it_sampled_with_the_same_bits():
    class Letters:
        """A tokenizer whose odd tokens are spaces."""

        def __call__(self, texts, **_):
            return transformers.BatchEncoding({"input_ids": TOKENS[[0, 0, 1, 1]], "attention_mask": LEFT[[0, 0, 1, 1]]})

        def batch_decode(self, replies, **_):
            return ["".join("x "[token % 2] for token in reply) for reply in replies.tolist()]

    train = runpy.run_path(str(ROOT / "examples" / "rl" / "policy_gradient.py"))["train"]
    options, model = (
        SimpleNamespace(group=2, steps=2, tokens=4, rate=0.01),
        model_of("llama", eos_token_id=list(range(1, 9))),
    )
    assert all(difference > 0 for _, difference in train(model, Letters(), options))
    before = model.lm_head.weight.clone()
    with deg.patch(model):
        assert [difference for _, difference in train(model, Letters(), options)] == [0, 0]
    assert not torch.equal(model.lm_head.weight, before)


@slow
def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["patched_model.py", "--tiny", "--model", "experts"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "benchmarks" / "patched_model.py"), run_name="__main__")
    assert "| experts, with `deg.patch` | 0 of " in capsys.readouterr().out


def like(x, gate, by=1, size=None):
    y = by * x * gate.sigmoid()
    return (y, x.square().sum(-1)) if size else y


def by_hand(dy, x, gate, by=1):
    opened = gate.sigmoid()
    return {"x": dy * by * opened, "gate": dy * by * x * opened * (1 - opened)}


@pytest.mark.parametrize("attached", [{"like": like}, {"backward": by_hand}], ids=["like", "backward"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_backward_can_be_attached_to_a_users_kernel(attached, compiled):
    x, gate = (torch.randn(3, 8, device=PLACE, requires_grad=True) for _ in range(2))
    gated = MINE.gated.with_backward(**attached)
    run = torch.compile(lambda *args, **more: gated(*args, **more), backend="aot_eager") if compiled else gated
    y = run(x, by=2.0, gate=gate)
    assert torch.equal(y, MINE.gated(x, gate, 2.0))
    want = torch.autograd.grad(like(x, gate, 2.0).sum(), (x, gate))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, gate)), want)


def test_a_formula_serves_several_results_a_tensor_passed_twice_and_second_derivatives():
    x = torch.randn(3, 8, device=PLACE, requires_grad=True)

    def derivatives(function):
        y, size = function(x, x, size=True)
        (first,) = torch.autograd.grad(y.sum() + size.sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(derivatives(MINE.gated.with_backward(like=like)), derivatives(like))


def test_a_backward_that_cannot_be_right_is_refused():
    x = torch.randn(3, 8, device=PLACE, requires_grad=True)
    with pytest.raises(deg.ArgumentError, match="updates `residual` in place"):
        deg.ops.add_rms_norm.with_backward(like=like)
    with pytest.raises(deg.ArgumentError, match="takes one function"):
        MINE.gated.with_backward()
    with pytest.raises(deg.ArgumentError, match="makes `y` itself"):
        MINE.gated.with_backward(like=like)(x, x, y=torch.empty_like(x))
    for attached, message in [
        ({"backward": lambda dy, x, gate: {"x": dy}}, "`gate` needs a gradient"),
        ({"backward": lambda dy, x, gate: dy}, "should return a dict"),
        ({"like": lambda x, gate: x.sum()}, "results of the kernel's shapes"),
    ]:
        with pytest.raises(deg.ArgumentError, match=message):
            MINE.gated.with_backward(**attached)(x, x).sum().backward()
