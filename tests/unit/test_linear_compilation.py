"""Planning a spec and writing its code take work in step with its length. Work is counted in calls."""

import long_specs
import numpy as np
import pytest
from calls import assert_close, call, ints, normal
from support import HOPPER, calls_in, load_text, parse_text

from deg import UnsupportedError
from deg.backends.code import plan_for, shader_for, triton_for
from deg.commands.explain import explanation
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.schedules.parts import emit
from deg.compiler.target import Target

SHADERS = ("search", "conditions", "arithmetic", "steps")


def compile_all(kind, count, target, width=32):
    spec = parse_text(long_specs.text_of(kind, count))["f"]
    program = elaborate(spec, Variant((("N", width),)))

    def action():
        plan = plan_for(program, target)
        for kernel in plan.kernels:
            (shader_for if target.is_shader else triton_for)(kernel, plan)
        assert explanation(spec, plan, "", with_ir=True) and repr(program.body[-1])

    return calls_in(action)


@pytest.mark.parametrize(
    ("kind", "target"),
    [*((kind, HOPPER) for kind in long_specs.KINDS), *((kind, Target("wgsl")) for kind in SHADERS)],
    ids=lambda value: getattr(value, "language", value),
)
def test_twice_the_length_takes_about_twice_the_work(kind, target, monkeypatch):
    monkeypatch.delenv("DEG_VERIFY")
    compile_all(kind, 2, target)  # imports, and reads the templates
    count = 4 if "attention" in kind else 8  # a layer of attention is two reductions deep
    assert compile_all(kind, 2 * count, target) < 3 * compile_all(kind, count, target)


def test_a_search_that_ends_a_range(compiled_backend):
    kernel = load_text(long_specs.text_of("search", 28)).f
    edges, x = np.arange(50, dtype=np.int32), ints(4, 10)
    assert call(kernel, compiled_backend, edges, x).tolist() == call(kernel, "reference", edges, x).tolist() == [3, 21]


@pytest.mark.parametrize("term", ["j + n", "x[j % N] + n"])
def test_a_loose_bound_on_a_range_is_not_its_length(term):
    """Ends that are indices reach their bound, so a device that cuts loops short still refuses those."""
    text = "@kernel\ndef f(x: i32[N], *, y: out(i32[N])):\n    y[n] = sum({} for j in range({}))"

    def launches(end):
        program = elaborate(parse_text(text.format(term, end))["f"], Variant((("N", 4),)))
        return plan_for(program, Target("wgsl", loop_limit=65535)).launches({})

    assert launches("min(x[n], 2**28)")
    with pytest.raises(UnsupportedError, match="a thread would loop about"):
        launches("n + 2**28")


def test_conditions_that_share_their_parts(compiled_backend):
    kernel = load_text(long_specs.text_of("conditions", 28)).f
    assert call(kernel, compiled_backend, ints(0), ints(-1, 20, 50, 1020)).tolist() == [0, 0, 1, 0]


def test_sinkhorn_rounds(compiled_backend):
    x = normal(4, 4)
    want = np.exp(x.astype(float))
    for _ in range(4):
        want /= want.sum(1, keepdims=True)
        want /= want.sum(0)
    assert_close(call(load_text(long_specs.text_of("sinkhorn", 4)).f, compiled_backend, x, x), want)


def test_residual_layers(compiled_backend):
    x, w = normal(8, 8), normal(8, 8, seed=1)
    want = x.astype(float)
    for _ in range(7):
        want = want + np.tanh(want @ w.T) / 16
    assert_close(call(load_text(long_specs.text_of("residual layers", 7)).f, compiled_backend, x, w), want)


def test_layers_that_cannot_be_stored_are_refused_past_a_limit(monkeypatch):
    monkeypatch.setattr(emit, "MOST_VALUES", 2000)
    text = long_specs.text_of("ragged attention", 12).replace("min(count[i], N)", "count[i]")
    with pytest.raises(UnsupportedError, match="over 2,000 values"):
        plan_for(elaborate(parse_text(text)["f"], Variant((("N", 32),))), HOPPER)
