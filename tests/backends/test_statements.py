"""Statements run in the order written, and a store touches only what it names."""

import dataclasses

import numpy as np
import pytest
from calls import assert_same_bits, call, ints, normal
from support import F32, library

from deg import checking
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import stores_in


def reusing(spec):
    return frozenset(name for name, parameter in spec.parameters.items() if parameter.reuses)


def in_place(kernel, backend, x, *rest):
    """The result when `y` is `x` itself."""
    arguments = dict(zip(list(kernel.spec.parameters)[1:], rest, strict=False)) | {"y": x}
    return checking.run(lambda **placed: kernel(x=placed["y"], **placed), kernel.spec, arguments, backend)["y"]


def counter(x):
    s = 0
    for step in x:
        if s < 2:
            s += step
        else:
            s = 0
        yield s


def cycle(x):
    s = 0
    for step in x:
        if s == 0:
            s = 1
        elif s == 1:
            s = 2
            if step > 1:
                s = 5
            else:
                s += 1
        else:
            s = 0
        yield s


def climb(x):
    s = 0
    for step in x:
        before = s
        if s < 3:
            for _ in range(3):
                s += step
        elif before < 6:
            s = before + 2
        else:
            s = -before
        yield s


MACHINES = {
    counter: """
        if s[b] < 2:
            s[b] += x[b, t]
        else:
            s[b] = 0""",
    cycle: """
        if s[b] == 0:
            s[b] = 1
        elif s[b] == 1:
            s[b] = 2
            if x[b, t] > 1:
                s[b] = 5
            else:
                s[b] += 1
        else:
            s[b] = 0""",
    climb: """
        before[b] = s[b]
        if s[b] < 3:
            for u in 3:
                s[b] += x[b, t]
        elif before[b] < 6:
            s[b] = before[b] + 2
        else:
            s[b] = -before[b]""",
}


@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.__name__)
def test_an_if_that_updates_the_state_it_tests(machine, backend, load):
    head = "@kernel\ndef f(x: i32[B, L], *, y: out(i32[B, L])):\n    s: state(i32[B])\n    for t in L:"
    x = np.random.default_rng(0).integers(1, 3, (3, 11), np.int32)
    got = call(load(f"{head}{MACHINES[machine]}\n        y[b, t] = s[b]").f, backend, x)
    assert got.tolist() == [list(machine(row)) for row in x.tolist()]


def test_an_if_guards_both_results_of_an_attend(backend, load):
    kernel = load("""
        @kernel
        def f(x: f32[N], lse: inout(f32[N]), *, y: out(f32[N])):
            s: state(f32[N])
            if x[n] > 1:
                s[n], lse[n] = attend({x[n]: 2 * x[n]})
            y[n] = s[n]
    """).f
    assert np.array(call(kernel, backend, np.array([1, 3], F32), np.array([9, 9], F32))).tolist() == [[9, 3], [0, 6]]


def test_a_state_tested_in_a_loop_and_after_it_does_not_cover_an_output(backend, load):
    kernel = load("""
        @kernel
        def f(x: f32[N], *, y: out(f32[N])):
            s: state(f32[N])
            for t in 1:
                if s[n] > 0:
                    y[n] = 1
                s[n] += x[n]
            if not s[n] > 0:
                y[n] = 2
    """).f
    assert call(kernel, backend, np.array([5, -5], F32)).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("y[at[n]] = x[n]", [2, 1, 0, 0]),
        ("y[n + at[0]] = x[n]", [0, 1, 2, 3]),
        ("if at[n] == 0:\n  y[n] = x[n]\n if n == 3:\n  y[n] = x[n] + x[0]", [0, 2, 0, 5]),
        ("for t in range(N - 2):\n  y[at[t] + 1] = x[t + 1]", [0, 3, 2, 0]),
        ("y[n] = x[n]\n y[at[n]] = x[n]", [2, 1, 3, 4]),
    ],
    ids=["scatter", "shift", "guarded copy", "loop", "whole"],
)
def test_what_is_missed_is_zero_in_place_too(body, want, backend, load):
    kernel = load(f"@kernel\ndef f(x: f32[N], at: i32[N], *, y: out(f32[N], reuses=x)):\n {body}").f
    x, at = np.array([1, 2, 3, 4], F32), ints(1, 0, -2, -2)
    assert call(kernel, backend, x, at).tolist() == in_place(kernel, backend, x, at).tolist() == want


def test_a_scatter_in_place_over_many_workgroups(backend, load):
    kernel = load("""
        @kernel(batch=B)
        def f(x: f32[B, C], at: i32[B], *, y: out(f32[B, C], reuses=x)):
            y[at[b], c] = x[b, c]
    """).f
    x, at = normal(70, 130), np.random.default_rng(0).permutation(100)[:70].astype(np.int32)
    want = np.zeros((100, 130), F32)
    want[at] = x
    assert_same_bits(in_place(kernel, backend, x, at), want[:70])


@pytest.mark.parametrize("options", ["", "batch=B"])
@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("y[cu[b]] = first[b]", [7, 1, 8, 1, 1]),
        ("start[b] = cu[b]\n y[start[b]] = first[b]", [7, 1, 8, 1, 1]),
        ("y[cu[b]] = cu[b + 1] - cu[b]", [2, 1, 1, 1, 1]),
        ("if l < 1:\n  y[cu[b] + l] = wide[b, l]", [4, 1, 4, 1, 1]),
        ("length[b] = cu[b + 1] - cu[b]\n y[0] = len(length[:])", [2, 1, 1, 1, 1]),
        ("y[cu[b]] = ends[b]", [5, 1, 5, 5, 1]),
        ("y[b + 1] = cu[b]", [1, 0, 2, 3, 1]),
    ],
    ids=["rows", "definition", "lengths", "ragged", "len", "one for each offset", "a copy of the offsets"],
)
def test_offsets_describe_one_row_fewer(body, want, options, backend, load):
    parameters = "cu: i32[B + 1], first: f32[B], y: inout(f32[S]), wide: f32[B, 2] = 4, ends: f32[B + 1] = 5"
    kernel = load(f"@kernel({options})\ndef f({parameters}):\n {body}").f
    assert call(kernel, backend, ints(0, 2, 3), np.array([7, 8], F32), np.ones(5, F32)).tolist() == want


def test_offsets_of_the_batch_that_place_a_store(backend, load):
    kernel = load("@kernel(batch=B)\ndef f(cu: i32[B + 1], y: inout(i32[S])):\n y[cu[b]] = b").f
    assert call(kernel, backend, ints(0, 2, 3), ints(9, 9, 9, 9)).tolist() == [0, 9, 1, 9]


@pytest.mark.parametrize("options", ["", "dynamic=[N]"])
def test_the_spare_nibble_of_an_inout_keeps_its_bits(options, backend, load):
    kernel = load(f"@kernel({options})\ndef f(x: i32[R, N], q: inout(u4[R, N])):\n q[r, n] = x[r, n]").f
    q = np.array([[0xFF, 0xAF], [0x12, 0x34]], np.uint8)
    assert call(kernel, backend, ints([1, 2, 3], [4, 5, 6]), q).tolist() == [[0x21, 0xA3], [0x54, 0x36]]
    assert call(kernel, backend, ints([1, 2, 3, 4], [5, 6, 7, 8]), q).tolist() == [[0x21, 0x43], [0x65, 0x87]]


@pytest.mark.parametrize("name", [name for name, spec in library().items() if reusing(spec)])
def test_no_library_kernel_pays_for_a_zero_fill_in_place(name):
    spec = library()[name]
    for case in spec.cases:
        program = elaborate(spec, dataclasses.replace(variant_of(spec, case), aliased=reusing(spec)))
        assert all(store.value.op != "const" for store in stores_in(program.body) if store.tensor.is_argument)
