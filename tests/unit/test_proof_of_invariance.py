"""What is proved of a spec's rows, where their sequences are taken to begin, and what a size may not change."""

import dataclasses

import pytest
from support import HOPPER, library, parse_text

from deg.backends.code import plan_for
from deg.compiler import invariance
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir import tile
from deg.compiler.ir.expr import walk
from deg.compiler.ir.origins import origin_of
from deg.compiler.ir.program import Variant
from deg.compiler.target import Target


def program_of(line):
    (spec,) = parse_text(f"""
        @kernel(batch=B, dynamic=[N])
        def f(x: f32[B, L], k: f32[N], at: i32[B], cu: i32[B + 1], seq: i32[N], w: i32, *, y: out(f32[B, L])):
            {line}
    """).values()
    return elaborate(spec, Variant((("L", 16),)))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("y[b, l] = x[b, l] * k[at[b]]", None),
        ("y[b, l] = sum(k[n] for n in range(cu[b], cu[b + 1])) * x[b, l]", None),
        ("y[b, l] = sum(k[n] for n in N if n >= cu[b] and seq[n] == at[b]) * x[b, l]", None),
        ("y[b, l] = x[b, l] - x[b - 1, l]", "reads other rows of `x`"),
        ("y[b, l] = x[at[b], l]", "reads other rows of `x`"),
        ("y[b, l] = x[b, l] + b", "own number"),
        ("y[b, l] = x[b, l] * k[b]", "own number"),
        ("y[b, l] = x[b, l] / B", "depends on the size of the batch"),
        ("y[b, l] = x[b, l] - mean(x[r, l] for r in B)", "the range of `r` follows the size of the batch"),
        ("y[at[b], l] = x[b, l]", "stores to other rows of `y`"),
        ("y[b, l] = sum(k[n] for n in N if seq[n] == at[b]) * x[b, l]", "where `n` begins for a row cannot be told"),
    ],
)
def test_a_doubt_has_its_reason(line, reason):
    said = invariance.verdict(program_of(line))
    assert (said.startswith("not proved") and reason in said) if reason else said.startswith("proved")


def test_the_library_is_proved_but_where_a_row_uses_its_number():
    programs = (elaborate(spec, variant_of(spec, spec.cases[0])) for spec in library().values())
    doubted = {program.name: reasons for program in programs if (reasons := invariance.doubts(program))}
    assert "same element" in doubted.pop("ragged_append")[0]  # two tokens may name one slot
    assert doubted.keys() == {"kv_append", "kv_update"}  # they read `pos[b % P]`
    assert all("own number" in reason for reasons in doubted.values() for reason in reasons)


@pytest.mark.parametrize(
    ("low", "origin"),
    [
        ("cu[b]", "cu[b]"),
        ("max(cu[b], 0)", "max(cu[b], 0)"),
        ("b * 300", "b * 300"),
        ("N - at[b]", "N - at[b]"),
        ("max(cu[b + 1] - at[b], 0)", "max(cu[b + 1] - at[b], 0)"),
        ("at[b] - w", "at[b] - w"),
        ("max(at[b] + l - w, 0)", "0"),
        ("max(at[b] + l - w, 0) if w > 0 else 0", "0"),
        ("N - L + l - w", "0"),
        ("max(cu[b], at[b] - w + 1)", "cu[b]"),
        ("cu[b] + max(at[b] - 8, 0)", "cu[b]"),
        ("b - min(at[b], w)", "b - at[b]"),
        ("at[b] - w if at[b] - w > cu[b] else cu[b]", "cu[b]"),
    ],
)
def test_where_a_sequence_begins(low, origin):
    program = program_of(
        f"y[b, l] = x[b, l] * sum(k[n] for n in range({low}, N)) + max(k[m] for m in range({origin}, N))"
    )
    store = program.body[-1]
    starts = {one.attr[0]: one.args[0] for one in walk([store.value]) if one.op == "reduce"}
    assert origin_of(starts["sum"], program.rows_in(store.domain)) is starts["max"]


@pytest.mark.parametrize("target", [HOPPER, Target("wgsl")], ids=["hopper", "wgsl"])
def test_the_library_needs_no_guess_at_its_ranges(target):
    for spec in (spec for spec in library().values() if "attention" in spec.name):
        plan = plan_for(elaborate(spec, variant_of(spec, spec.cases[-1])), target)
        assert not [note for note in plan.notes if "no proved bound" in note], spec.name


def test_a_width_that_picks_other_code_leaves_no_order_to_triton():
    spec = library()["softmax"]
    for even in (frozenset(), spec.alignable):
        plan = plan_for(elaborate(spec, dataclasses.replace(variant_of(spec, spec.cases[0]), even=even)), HOPPER)
        reductions = [
            one for kernel in plan.kernels for one in tile.flatten(kernel.body) if isinstance(one, tile.Reduce)
        ]
        assert {bool(one.chains) for one in reductions if one.reducer == "sum"} == {True}
        assert len(plan.launches({"R": 4, "C": 4096})) == 1
