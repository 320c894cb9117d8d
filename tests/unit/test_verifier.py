"""The verifier accepts what the compiler makes, and rejects each planted fault. Both IRs print as text."""

import dataclasses
import re

import pytest
from support import HOPPER, ROOT, library

from deg.backends.code import plan_for, shader_for, triton_for
from deg.backends.shader import lower
from deg.backends.shader.instructions import SharedBarrier
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir import tile
from deg.compiler.ir.expr import const, index, node
from deg.compiler.ir.program import Program, Store, Tensor, Variant
from deg.compiler.ir.reductions import Reducer
from deg.compiler.ir.text import kernel_text, program_text
from deg.compiler.ir.verify import Malformed, verify
from deg.compiler.target import Target

ROW, COLUMN, DEPTH = tile.Axis("row", 4, 0), tile.Axis("column", 8, 1), tile.Axis("k", 16, 2)
X, Y = Tensor("x", "f32", (const(8),), "in"), Tensor("y", "f32", (const(8),), "out")
SCRATCH = Tensor("s", "f32", (const(8),), "scratch")
TRUE, ONE, N = const(True), const(1.0), index("n")
THREAD = node("thread", "i32", (), 64)


def var(*axes, mutable=True, dtype="f32"):
    return node("var", dtype, (), tile.Var("v", axes, mutable=mutable))


def fetch(offset, mask=TRUE):
    return node("fetch", "f32", (offset, mask), X)


def program_of(name):
    spec = library()[name]
    return elaborate(spec, variant_of(spec, spec.cases[0]))


A, FIXED, TOTAL, PLACE = var(COLUMN), var(mutable=False), var(ROW, COLUMN), var(dtype="i32", mutable=False)
KERNEL_FAULTS = [
    ("out of scope", [tile.Write(Y, COLUMN.lane, A, TRUE)]),
    ("out of scope", [tile.If(TRUE, body=(tile.Let(A, ONE),)), tile.Write(Y, COLUMN.lane, A, TRUE)]),
    ("target undeclared", [tile.Assign(A, ONE)]),
    ("target declared", [tile.Let(A, ONE), tile.Let(A, ONE)]),
    ("changes a constant", [tile.Let(FIXED, ONE), tile.Assign(FIXED, ONE)]),
    ("another type", [tile.Let(A, const(1))]),
    ("types in `add`", [tile.Let(A, node("add", "f32", (ONE, const(1))))]),
    ("not of type i32", [tile.Write(Y, COLUMN.lane, const(1), TRUE)]),
    ("lacks an axis", [tile.Let(A, fetch(ROW.lane))]),
    ("lacks an axis", [tile.Reduce(FIXED, fetch(ROW.lane), Reducer.SUM, COLUMN)]),
    ("wrong axis", [tile.Let(TOTAL, ONE), tile.Dot(TOTAL, fetch(COLUMN.lane), ONE, ONE, DEPTH)]),
    ("a truth value", [tile.Let(A, fetch(COLUMN.lane, COLUMN.lane))]),
    ("with no mask", [tile.Write(Y, DEPTH.lane, ONE, TRUE)]),
    ("with no mask", [tile.Let(TOTAL, fetch(COLUMN.lane * 2, ROW.lane < 2))]),
    ("input `x` is written", [tile.Write(X, COLUMN.lane, ONE, TRUE)]),
    ("differs along an axis", [tile.If(ROW.lane < 2, body=(tile.Barrier(),))]),
    ("only some threads", [tile.Let(PLACE, THREAD & 3), tile.If(PLACE < 2, body=(SharedBarrier(),))]),
    ("the other IR", [tile.Let(A, X.read([const(0)]))]),
]


def kernel_of(*body):
    return tile.Kernel("k", "rows", body, const(1), 64, {})


def test_a_sound_kernel_is_accepted():
    masked = tile.Write(Y, DEPTH.lane, ONE, DEPTH.lane < 8)
    verify(kernel_of(tile.Let(A, fetch(COLUMN.lane)), tile.Write(Y, COLUMN.lane, A, TRUE), masked, SharedBarrier()))


@pytest.mark.parametrize(("words", "body"), KERNEL_FAULTS, ids=[words for words, _ in KERNEL_FAULTS])
def test_a_fault_in_a_kernel_is_rejected(words, body):
    with pytest.raises(Malformed, match=words):
        verify(kernel_of(*body))


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("out of scope", {"value": X.read([index("other")])}),
        ("for each axis", {"subscripts": (N, N)}),
        ("not of type i32", {"value": N}),
        ("is stored to", {"tensor": X}),
        ("a guard", {"guard": N}),
        ("the host cannot", {"domain": {N: N}}),
        ("the scratch that it writes", {"tensor": SCRATCH, "value": SCRATCH.read([N])}),
        ("the other IR", {"value": fetch(const(0))}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_a_program_is_rejected(words, change):
    sound = Store(Y, (N,), X.read([N]), {N: const(8)})
    program = Program("p", Variant(), {}, (sound,), (), {}, {}, frozenset())
    verify(program)
    with pytest.raises(Malformed, match=words):
        verify(dataclasses.replace(program, body=(dataclasses.replace(sound, **change),)))


def test_a_faulty_pass_is_caught_and_named(monkeypatch):
    def lose_declarations(kernel):
        return kernel.expanded(lambda one: [] if isinstance(one, tile.Let) else [one])

    monkeypatch.setattr(lower, "name_loop_bounds", lose_declarations)
    plan = plan_for(program_of("rms_norm"), Target("wgsl"))
    with pytest.raises(Malformed, match=r"after lose_declarations, .* out of scope\nkernel rms_norm"):
        shader_for(plan.kernels[0], plan)


def test_both_irs_print_as_text():
    program = program_of("linear")
    assert re.search(
        r"y\[m, n\] = .*reduce\('sum', k, 0, 200, .*load\(w, n, k\).* for m < M, n < 72", program_text(program)
    )
    text = kernel_text(plan_for(program, HOPPER).kernels[0])
    assert re.search(
        r"(?s)\n  for first_k\S*, 0, 200, step \d+, prefetch operands\n.*\n    dot total\S*<row:.*write y", text
    )


def test_text_writes_a_shared_value_once():
    value = fetch(COLUMN.lane)
    for _ in range(40):
        value = value * value
    assert len(kernel_text(kernel_of(tile.Let(A, value))).splitlines()) == 42


@pytest.mark.parametrize("name", ["fork_attention", "fork_delta_rule", "linear"])
def test_no_backend_asks_which_schedule_made_a_kernel(name):
    for target, lowered in ((HOPPER, triton_for), (Target("wgsl"), shader_for)):
        plan = plan_for(program_of(name), target)
        for kernel in plan.kernels:
            assert lowered(dataclasses.replace(kernel, schedule=""), plan) == lowered(kernel, plan)
    sources = [path for folder in ("backends", "templates") for path in (ROOT / folder).rglob("*.[pj][yi]*")]
    assert [path for path in sources if path.suffix != ".pyc" and re.search(r"\.schedule\b", path.read_text())] == []
