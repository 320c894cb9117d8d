"""The language's rules, each on a small case whose answer is written out."""

import math

import numpy as np
import pytest
from calls import assert_close, assert_same_bits, call, ints, normal
from support import F32, parse_text

import deg
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant

INF, LEAST, MOST = math.inf, -(2**31), 2**31 - 1


def floats(*values):
    return np.array(values, F32)


def table_kernel(load, operand, result, expressions):
    """Stores each expression of `a[n]` and `b[n]` to a row of its output."""
    choice = " else ".join(f"({text}) if row == {row}" for row, text in enumerate(expressions))
    return load(f"""
        @kernel
        def table(a: {operand}[N], b: {operand}[N], *, y: out({result}[{len(expressions)}, N])):
            y[row, n] = {choice} else 0
    """).table


def test_integer_operators_at_their_edges(backend, load):
    rules = {
        "a[n] + b[n]": lambda a, b: a + b,
        "a[n] * b[n]": lambda a, b: a * b,
        "a[n] // b[n]": lambda a, b: a // b if b else 0,
        "a[n] % b[n]": lambda a, b: a % b if b else 0,
        "a[n] // 4 + a[n] % 3 + a[n] // -3": lambda a, b: a // 4 + a % 3 + a // -3,
        "a[n] << b[n]": lambda a, b: a << b if 0 <= b < 32 else 0,
        "a[n] >> b[n]": lambda a, b: a >> (b if 0 <= b < 32 else 31),
        "a[n] ** b[n]": lambda a, b: pow(a, b, 2**32) if b >= 0 else 0,
        "abs(a[n]) - -b[n]": lambda a, b: abs(a) + b,
        "a[n] + 1 > a[n]": lambda a, b: a != MOST,
        "a[n] * 0x9E3779B9": lambda a, b: a * 0x9E3779B9,
        "i8(a[n]) + u8(b[n])": lambda a, b: min(max(a, -128), 127) + min(max(b, 0), 255),
        "-7 <= a[n] < b[n]": lambda a, b: -7 <= a < b,
    }
    edges = (0, 1, -1, 2, -7, 31, 32, 300, MOST, LEAST)
    pairs = [(a, b) for a in edges for b in edges]
    got = call(table_kernel(load, "i32", "i32", rules), backend, *np.array(pairs, np.int32).T)
    for (text, rule), row in zip(rules.items(), got.tolist(), strict=True):
        assert row == [(rule(a, b) + 2**31) % 2**32 - 2**31 for a, b in pairs], text


def test_floats_to_integers(backend, load):
    kernel = table_kernel(
        load, "f32", "i32", ["i32(a[n])", "i8(a[n])", "u4(a[n])", "i32(round(a[n]))", "i32(floor(a[n]))"]
    )
    a = floats(-2.5, -0.5, 0.5, 1.5, 2.5, 200.7, 3e9, -INF)
    assert call(kernel, backend, a, a).tolist() == [
        [-2, 0, 0, 1, 2, 200, MOST, LEAST],
        [-2, 0, 0, 1, 2, 127, 127, -128],
        [0, 0, 0, 1, 2, 15, 15, 0],
        [-2, 0, 0, 2, 2, 201, MOST, LEAST],
        [-3, -1, 0, 1, 2, 200, MOST, LEAST],
    ]


def test_infinities(backend, load):
    texts = ["min(a[n], b[n])", "max(a[n], b[n])", "exp(a[n])", "a[n] < b[n]", "a[n] == -inf", "inf if a[n] else -inf"]
    got = call(table_kernel(load, "f32", "f32", texts), backend, floats(INF, -INF, 0), floats(1, 1, INF))
    assert got.tolist() == [[1, -INF, 0], [INF, 1, INF], [INF, 0, 1], [0, 1, 1], [0, 1, 0], [INF, INF, -INF]]


def test_mixed_arithmetic(backend, load):
    rules = {
        "a[n] // b[n]": [-3, -4],
        "a[n] % b[n]": [0.5, -1],
        "a[n] ** b[n]": [30.25, 1 / 49],
        "a[n] ** (n + 3)": [-166.375, 2401],
        "2 ** -(n + 1)": [0.5, 0.25],
        "(n + 1) / 2": [0.5, 1],
        "a[n] * -3000000000": [16.5e9, -21e9],
        "(n + 1) / 4294967296": [2**-32, 2**-31],
    }
    got = call(table_kernel(load, "f32", "f32", rules), backend, floats(-5.5, 7), floats(2, -2))
    np.testing.assert_allclose(got, list(rules.values()), rtol=1e-5)


def test_functions_are_accurate(backend, load):
    rules = {name: getattr(math, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "erf")}
    rules |= {"rsqrt": lambda x: x**-0.5, "sigmoid": lambda x: 1 / (1 + math.exp(-x))}
    a = np.concatenate(
        [np.geomspace(1e-8, 20, 200), 1 + np.geomspace(1e-6, 0.1, 8), 1 - np.geomspace(1e-6, 0.1, 8)]
    ).astype(F32)
    got = call(table_kernel(load, "f32", "f32", [f"{name}(a[n])" for name in rules]), backend, a, a)
    for (name, rule), row in zip(rules.items(), got, strict=True):
        np.testing.assert_allclose(row, [rule(x) for x in a.tolist()], rtol=1e-5, err_msg=name)


def test_reductions_over_nothing(backend, load):
    kernel = load("""
        @kernel
        def nothing(x: f32[N], ends: i32[2], *, y: out(f32[4]), z: out(i32[2])):
            y[0] = sum(x[k] for k in range(ends[0], ends[1]))
            y[1] = mean(x[k] for k in N if x[k] > 100)
            y[2] = max(x[k] for k in range(ends[0], ends[1]))
            y[3] = min(x[k] for k in N if k < 0)
            z[0] = max(k for k in range(ends[0], ends[1]))
            z[1] = min(k for k in 0)
    """).nothing
    y, z = call(kernel, backend, normal(20), ints(MOST, LEAST))
    assert (y.tolist(), z.tolist()) == ([0, 0, -INF, INF], [LEAST, MOST])


def test_a_filter_that_an_absent_input_always_fails(backend, load):
    kernel = load("""
        @kernel
        def none(x: f32[R, C], wanted: f32[C] = 0, *, y: out(f32[R])):
            s: state(f32[R])
            for t in 2:
                s[r] += sum(x[r, c] for c in C if wanted[c] == 2) + 1
            y[r] = s[r]
    """).none
    assert call(kernel, backend, normal(2, 33)).tolist() == [2, 2]


def test_a_size_of_one_does_not_change_a_range(backend, load):
    """`i * STEP` is then `i`, but it is still not a bare subscript."""
    kernel = load("""
        def at(row, place):
            return row[place]

        @kernel
        def spread(x: f32[N], like: f32[STEP], long: f32[M], y: inout(f32[M])):
            y[i * STEP] = at(long, i // STEP) + at(x, i)
    """).spread
    assert call(kernel, backend, floats(1, 2), floats(0), floats(5, 5, 5), floats(9, 9, 9)).tolist() == [6, 7, 9]


def test_helpers_and_constants(backend, load):
    kernel = load("""
        def slot(table, i, offset=0):
            return table[i] * WIDTH + offset

        def twice(f, x):
            once = f(x)
            return f(once)

        WIDTH = 2
        HALF = f16

        @kernel
        @case(N=WIDTH, M=3 * WIDTH)
        def place(x: HALF[N], table: i32[N], y: inout(f32[M])):
            def grown(v):
                return v * N
            mean[i] = twice(grown, x[i])
            y[slot(table, i, offset=1)] = mean[i]
    """).place
    assert call(kernel, backend, np.array([1, 2], np.float16), ints(2, 0), np.zeros(6, F32)).tolist() == [
        0,
        8,
        0,
        0,
        0,
        4,
    ]


def test_a_helper_of_the_kernel_sees_a_name_that_is_defined_later(load):
    kernel = load("""
        STEP = 1

        @kernel
        def f(*, y: out(i32[2])):
            def step():
                return STEP
            y[0] = step()
            STEP = 5
            y[1] = step()
    """).f
    assert call(kernel, "reference").tolist() == [1, 5]


def test_a_helper_may_return_an_attend_for_two_outputs(backend, load):
    kernel = load("""
        def pooled(scores, values):
            return attend({scores[n]: values[n] for n in len(scores)}, base=2)

        @kernel(batch=R)
        def pool(x: f32[*R, N], *, y: out(f32[*R]), lse: out(f32[*R])):
            doubled: state(f32[*R, N])
            doubled[r, n] = 2 * x[r, n]
            y[r], lse[r] = pooled(x[r, :], doubled[r, :])
    """).pool
    assert_close(np.array(call(kernel, backend, floats([0, 1]))), [[4 / 3], [math.log2(3)]])


def test_reads_see_the_entry_and_stores_keep_their_order(backend, load):
    kernel = load("""
        @kernel
        def shuffle(q: inout(f32[N]), *, y: out(f32[N])):
            q[n] = q[N - 1 - n]
            if n % 2 == 0:
                q[n] = q[n]
            y[n] = q[n + 1]
    """).shuffle
    x = normal(5000)
    q, y = call(kernel, backend, x)
    assert_same_bits(q, np.where(np.arange(5000) % 2, x[::-1], x))
    assert_same_bits(y, np.append(x[1:], floats(0)))


def test_a_copy_onto_itself_is_dropped_only_when_that_is_safe():
    def stores(body):
        spec = parse_text(f"@kernel\ndef f(x: T[N], *, y: out(T[N], reuses=x)):\n{body}")["f"]
        return len(elaborate(spec, Variant(types=(("T", "f16"),), aliased=frozenset("y"))).body)

    assert stores(" y[n] = x[n]") == 0
    assert stores(" y[n] = x[n]\n y[0] = 1") == 1
    assert stores(" y[0] = 1\n y[n] = x[n]") == 2
    assert stores(" for t in 2:\n  y[n] = x[n]\n  y[t] = 1") == 1


def test_a_copy_onto_itself_in_a_loop_undoes_the_step_before(backend, load):
    kernel = load("""
        @kernel
        def last(q: inout(f32[N])):
            for t in N:
                q[n] = q[n]
                q[t] = 0
    """).last
    assert call(kernel, backend, floats(1, 2, 3)).tolist() == [1, 2, 0]


@pytest.mark.parametrize("int64", [frozenset(), frozenset(["rows"])])
@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("y[r, c] = x[rows[r], c]", 1),
        ("y[r, c] = x[rows[c], c]", 0),
        ("y[r, c] = x[i32(r / 2), c]", 0),
        ("y[r, c] = x[i32(x[r, 0]), c]", 0),
    ],
)
def test_only_a_rows_own_index_is_trusted(line, count, int64):
    spec = parse_text(f"@kernel\ndef f(x: T[R, C], rows: i32[R], *, y: out(T[R, C], reuses=x)):\n {line}")["f"]
    assert len(elaborate(spec, Variant(aliased=frozenset("y"), int64=int64)).trusted) == count


def test_nested_loops_and_states_under_if(backend, load):
    kernel = load("""
        @kernel(batch=B)
        def count(x: i32[B, L], *, y: out(i32[B, L]), steps: out(i32[1])):
            s: state(i32[B])
            calls: state(i32[1])
            s[b] = 16777217
            for t in L:
                before[b, t] = s[b] + x[b, t]
                if x[b, t] > 0:
                    local: state(i32[B])
                    for u in range(1, 4):
                        local[b] += u * x[b, t]
                    s[b] = local[b] * 0.5
                else:
                    if x[b, t] < 0:
                        s[b] += 2
                calls[0] += 1
                y[b, t] = s[b] - before[b, 0] + x[b, 0]
            steps[0] = calls[0]
    """).count
    y, steps = call(kernel, backend, np.array([[0, -1, 0], [0, 1, 2]], np.int32))
    assert (y.tolist(), steps.tolist()) == ([[0, 2, 0], [0, 3 - 16777217, 3]], [3])


def test_an_empty_state_does_not_stop_another(backend, load):
    kernel = load("""
        @kernel(dynamic=[A])
        def two(a: f32[A], x: f32[L, D], *, y: out(f32[A]), z: out(f32[D])):
            p: state(f32[A])
            s: state(f32[D])
            for t in L:
                p[i] += a[i]
                s[d] += x[t, d]
            y[i] = p[i]
            z[d] = s[d]
    """).two
    assert call(kernel, backend, floats(), floats([1, 2], [3, 4]))[1].tolist() == [4, 6]


def test_what_a_call_happens_not_to_store_is_zero(backend, load):
    kernels = load("""
        @kernel
        def scatter(x: f32[N], to: i32[N], *, y: out(f32[N])):
            y[to[n]] = x[n]

        @kernel(dynamic=[L])
        def last(x: f32[L, N], *, y: out(f32[N])):
            for t in L:
                y[n] = x[t, n]
    """)
    assert call(kernels.scatter, backend, floats(1, 2, 3), ints(2, 7, 0)).tolist() == [3, 0, 1]
    assert call(kernels.last, backend, normal(0, 2)).tolist() == [0, 0]
    assert_same_bits(call(kernels.last, backend, normal(3, 2)), normal(3, 2)[2])


def test_a_size_that_leaves_an_output_unstored_is_refused(load):
    kernel = load("""
        @kernel
        def blocks(x: f32[N // 128, 128], *, y: out(f32[N])):
            y[128 * i + j] = x[i, j]
    """).blocks
    assert_close(call(kernel, "reference", normal(2, 128), y=np.empty(256, F32)), normal(2, 128).ravel())
    with pytest.raises(deg.SpecError, match="part of the output `y` is never stored"):
        kernel(normal(2, 128), y=np.empty(257, F32), backend="reference")


def test_u4_of_odd_width(backend, load):
    kernel = load("""
        @kernel
        def shift(like: f32[N], x: u4[N], *, y: out(u4[N])):
            y[n] = x[n + 1] * 6
    """).shift
    assert call(kernel, backend, normal(3), np.array([0x21, 0xF3], np.uint8)).tolist() == [0xFC, 0x00]


def test_an_assert_on_types_narrows_a_case():
    spec = parse_text("""
        @kernel
        @case(N=3)
        def halves(x: T[N], *, y: out(T[N])):
            assert T != f32 or N % 2 == 0
            y[n] = x[n]
    """)["halves"]
    assert [case.types["T"] for case in spec.cases] == ["f16", "bf16"]
