"""The checker must be able to fail, and its random inputs must suit any kernel."""

import numpy as np
import pytest
from support import F16, library, parse_text

import deg
from deg.checking import Mismatch, Trial, batch_row, compare, tolerances_for
from deg.commands.cost import cost_of
from deg.compiler.errors import BackendError, UnsupportedError
from deg.compiler.front.cases import scalar_values
from deg.samples import arguments_for

DOUBLE = """
    @kernel(batch=R)
    @case(R=4, C=8, T=f32)
    def double(x: T[R, C], *, y: out(T[R, C])):
        y[r, c] = 2 * x[r, c]
"""


def trial_of(text):
    (spec,) = parse_text(text).values()
    return Trial(deg.Kernel(spec), spec, spec.cases[0])


@pytest.mark.parametrize(
    ("got", "want", "message"),
    [
        ([1, 2.001], [1, 2], r"off by 4.5e-04.*at \[1\] it is 2.001, and should be 2"),
        ([np.nan, 2], [1, 2], "NaN or is not written in 1 of 2"),
        ([np.nan], [np.nan], "the reference gives NaN"),
        ([-1e300], [-np.inf], "infinity"),
        ([np.inf], [-np.inf], "infinity"),
        ([1e-30], [0], "off by inf"),
        ([1, 2], [1], r"float64\[2\], and should be float64\[1\]"),
    ],
)
def test_compare_refuses(got, want, message):
    with pytest.raises(Mismatch, match=message):
        compare(np.array(got, float), np.array(want, float), 2e-5)


def test_compare_gives_the_relative_error_of_the_finite_part():
    assert compare(np.array([-np.inf, 3, 4.5]), np.array([-np.inf, 3, 4]), 1) == pytest.approx(0.1)
    assert compare(np.zeros(0), np.zeros(0), 0) == 0


def test_tolerances_are_exact_for_copies_and_integers():
    def of(name, place):
        spec = library()[name]
        return tolerances_for(Trial(None, spec, spec.cases[place]).program, spec.cases[place])

    assert of("embedding", 1) == {"y": 0}
    assert of("sample", 1) == {"token": 0}
    assert [of("attention", place) for place in range(3)] == [{"o": one, "lse": one} for one in (2e-5, 2e-3, 1.6e-2)]


def slightly_off(x, y):
    y.write(2.001 * x.numpy())


def skips_a_row(x, y):
    y[1:].write(2 * x.numpy()[1:])


def follows_the_batch(x, y):
    y.write(np.nextafter(2 * x.numpy(), np.float32(len(x) - 2) * np.inf))


def writes_too_far(x, y):
    y.write(2 * x.numpy())
    beyond = y.layout._replace(shape=(1, 1), address=y.layout.bounds[1])
    deg.Array(y.device, y.memory, y.base, beyond).write([[0]])


def refuses(x, y):
    raise UnsupportedError("no f64")


def breaks(x, y):
    raise BackendError("lost")


@pytest.mark.parametrize(
    ("kernel", "status", "detail"),
    [
        (slightly_off, "fail", "over the tolerance"),
        (skips_a_row, "fail", "not written in 8 of 32"),
        (follows_the_batch, "fail", "not invariant: row 1"),
        (writes_too_far, "fail", "memory next to `y`"),
        (refuses, "unsupported", "no f64"),
        (breaks, "fail", "lost"),
    ],
)
def test_a_faulty_backend_is_caught(kernel, status, detail):
    trial = trial_of(DOUBLE)
    sound = trial.check("reference")
    assert (sound.status, sound.invariant) == ("pass", True)
    trial.kernel = kernel
    verdict = trial.check("reference")
    assert verdict.status == status and detail in verdict.detail
    assert verdict.device_failed == (kernel is breaks)


def test_a_row_that_uses_its_own_number_is_not_tried_alone():
    verdict = trial_of(DOUBLE.replace("2 *", "r *")).check("reference")
    assert (verdict.status, verdict.invariant) == ("pass", False)


def test_a_row_of_offsets_keeps_both_its_ends():
    spec = library()["variable_length_merge_states"]
    row = batch_row(spec, arguments_for(spec, spec.cases[0]), 2)
    assert row["indptr"].tolist() == [3, 7] and len(row["v"]) == 1 and len(row["vs"]) == 7


@pytest.mark.parametrize(
    "body",
    [
        "y[n] = log(a[0, n]) + rsqrt(1 - b[0, n])",
        "y[n] = a[0, n] ** 1.5 / sum(b[t, n] for t in L)",
        "y[n] = sum(a[t, n] * b[t, n] for t in L) ** 2",
        "s: state(f32[N])\n    for t in L:\n        s[n] = exp(a[t, n] * b[t, n]) * s[n] + 1\n    y[n] = s[n]",
        "s: state(f32[N])\n    for t in L:\n        s[n] = exp(-a[t, n]) * s[n] + b[t, n]\n    y[n] = s[n]",
    ],
)
def test_random_inputs_keep_a_kernel_finite_in_f16(body):
    head = "@kernel\n@case(L=5000, N=8)\ndef f(a: f16[L, N], b: f16[L, N], *, y: out(f16[N])):\n    "
    result = trial_of((head.replace("5000", "200") if "state" in body else head) + body).expected["y"]
    assert result.dtype == F16 and np.isfinite(result).all() and result.any()


def test_random_subscripts_are_distinct_and_in_range():
    arguments = trial_of("""
        @kernel
        @case(N=40, M=50)
        def scatter(x: f32[N], at: i32[N], y: inout(f32[M])):
            y[at[n]] = x[n]
    """).arguments
    assert len(set(arguments["at"])) == 40 and set(arguments["at"]) <= set(range(50))


def test_a_case_gives_u4_values_one_by_one():
    trial = trial_of("""
        @kernel
        @case(q=[1, 2, 15])
        def widen(q: u4[N], *, y: out(i32[N])):
            y[n] = q[n]
    """)
    assert trial.expected["y"].tolist() == [1, 2, 15]


def test_costs_count_what_the_maths_needs():
    def cost(name, **scalars):
        spec = library()[name]
        trial = Trial(None, spec, spec.cases[0])
        return cost_of(
            trial.program, trial.arguments, scalar_values(spec, trial.case.sizes | scalars)
        ), trial.case.sizes

    linear, n = cost("linear")
    assert linear.flops == (2 * n["K"] + 1) * n["M"] * n["N"]
    assert linear.bytes == 4 * (n["M"] * n["K"] + n["N"] * n["K"] + n["N"] + n["M"] * n["N"])
    gather, n = cost("embedding")
    assert gather.bytes == 4 * n["S"] * (2 * n["C"] + 1)
    (full, n), (causal, _) = cost("attention"), cost("attention", causal=True)
    assert full.flops == pytest.approx(4 * n["B"] * n["L"] * n["HQ"] * n["N"] * n["D"], rel=0.03)
    assert causal.flops / full.flops == pytest.approx(1 - (n["L"] - 1) / 2 / n["N"], rel=0.01)


def verdict_when_spoilt(text, spoil):
    """For a device on which `y` becomes `spoil(the right result, what y held before)`."""
    trial, faulty = trial_of(text), deg.device("reference", adjust=lambda target: target)
    right = trial.kernel

    def kernel(y, **inputs):
        result = right(**inputs).numpy()
        y.write(spoil(result, y.numpy()) if y.device is faulty else result)

    trial.kernel = kernel
    assert trial.check("reference").status == "pass"
    return trial.check(faulty)


@pytest.mark.parametrize("rows", [0, 1])
def test_invariance_is_tested_though_the_case_has_no_two_rows(rows):
    text = DOUBLE.replace("R=4", f"R={rows}")
    assert trial_of(text).check("reference").invariant
    verdict = verdict_when_spoilt(text, lambda right, _: np.nextafter(right, np.float32(len(right) - 1.5) * np.inf))
    assert "not invariant: row 0" in verdict.detail


@pytest.mark.parametrize(
    ("first", "invariant"), [("", True), ("assert B <= 2", True), ("assert B == 1", False)], ids=str
)
def test_a_batch_grows_from_the_values_that_the_case_names(first, invariant):
    trial = trial_of(f"""
        @kernel(batch=B, dynamic=[N])
        @case(N=9, cu=[2, 7], by=[3])
        def f(x: f32[N], cu: i32[B + 1], by: i32[B], *, y: out(f32[B])):
            {first}
            y[b] = by[b] * sum(x[n] for n in range(cu[b], cu[b + 1]))
    """)
    verdict = trial.check("reference")
    assert (verdict.status, verdict.invariant) == ("pass", invariant)
    if invariant:
        assert trial.grown.expected["y"][0] != 0


SCALED = """
    def scale(high, low):
        return inf if (high >> 2) & 31 == 31 else exp2(((high >> 2) & 31) - 15) * (1 + ((high & 3) * 256 + low) / 1024)

    @kernel(batch=R)
    @case(R=512)
    def decode(blocks: u8[R, 34], *, y: out(f32[R, 32])):
        y[r, c] = scale(blocks[r, 1], blocks[r, 0]) * (blocks[r, c + 2] - 128)
"""
SPOILT = {
    "some scales": SCALED,
    "every sum": SCALED.replace("f32[R, 32]", "f32[1]").replace(
        "y[r, c] = scale(blocks[r, 1], blocks[r, 0]) * (blocks[r, c + 2] - 128)",
        "y[0] = sum(scale(blocks[r, 1], blocks[r, 0]) * (blocks[r, 2] - 128) for r in R)",
    ),
    "powers of two": """
        @kernel(batch=R)
        @case(R=256)
        def f(e: u8[R, 8], x: f32[8], *, y: out(f32[R])):
            y[r] = sum(exp2(max(e[r, k], 8) - 127) * x[k] * 4 for k in 8)
    """,
    "overflow": DOUBLE.replace("R=4", "R=600").replace("2 * x[r, c]", "exp(100 * x[r, c]) / 3"),
    "floats": DOUBLE.replace("2 * x[r, c]", "sqrt(x[r, c] - x[r, 0] + 0.25)"),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_right_kernel_passes_though_random_inputs_make_results_not_finite(name, shader_backend):
    trial = trial_of(SPOILT[name])
    assert not np.isfinite(trial.expected["y"]).all()
    verdict = trial.check(shader_backend)
    assert (verdict.status, verdict.invariant) == ("pass", name != "every sum"), verdict.detail


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (lambda right, before: np.where(np.isnan(right), before, right), "is not written in"),
        (lambda right, before: np.where(np.isinf(right), 0, right), "differs in an infinity"),
        (lambda right, before: np.where(np.isinf(right), -right, right), "differs in an infinity"),
        (lambda right, before: np.where(right == 0, np.nan, right), "has NaN"),
        (lambda right, before: np.where(abs(right) > 1e5, right * 1.01, right), "over the tolerance"),
        (lambda right, before: np.where(abs(right) < 1, 0, right), "over the tolerance"),
    ],
    ids=["unwritten NaNs", "no infinity", "other infinity", "more NaNs", "large values", "small values"],
)
def test_a_wrong_kernel_is_caught_among_results_that_are_not_finite(spoil, detail):
    assert detail in verdict_when_spoilt(SCALED, spoil).detail


def test_an_infinity_that_the_spec_chose_must_be_exact():
    text = DOUBLE.replace("2 * x[r, c]", "x[r, c] if c <= r else -inf")
    assert "differs in an infinity" in verdict_when_spoilt(text, lambda right, _: np.maximum(right, -3e38)).detail


def test_a_case_whose_results_are_all_nan_proves_nothing():
    verdict = trial_of(DOUBLE.replace("2 * x[r, c]", "sqrt(-1 - abs(x[r, c]))")).check("reference")
    assert verdict.status == "fail" and "name values in the case" in verdict.detail
