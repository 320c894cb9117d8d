"""`argmax`, `argmin`, `argsort` and `cutoff`, against NumPy."""

import numpy as np
import pytest
from calls import assert_same_bits, call, ints, normal
from support import F32, HOPPER, load_text, on

from deg.backends.code import plan_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant

SPECS = """
    @kernel(batch=B{dynamic})
    def extremes(x: T[B, N], *, high: out(i32[B]), low: out(i32[B])):
        high[b] = argmax(x[b, j] for j in N)
        low[b] = argmin(x[b, j] for j in N)

    @kernel(batch=B{dynamic})
    def first(x: T[B, N], count: i32, *, y: out(i32[B, count])):
        y[b, i] = argsort(x[b, j] for j in N)[i]

    @kernel(batch=B{dynamic})
    def ordered(x: T[B, N], *, y: out(i32[B, N])):
        y[b, j] = argsort(x[b, j] for j in N)[j]

    @kernel(batch=B{dynamic})
    def threshold(x: T[B, N], w: f32[B, N], mass: f32[B], *, y: out(f32[B])):
        y[b] = cutoff({{x[b, j]: w[b, j] for j in N}}, mass[b])

    @kernel(batch=B{dynamic})
    def ragged(x: f32[B, N], low: i32[B], high: i32[B], count: i32, *,
               best: out(i32[B]), order: out(i32[B, count]), third: out(f32[B])):
        best[b] = argmax(x[b, j] for j in range(low[b], high[b]) if j % 3 != 1)
        order[b, i] = argsort(x[b, j] for j in range(low[b], high[b]) if j % 3 != 1)[i]
        third[b] = cutoff({{x[b, j]: 1 for j in range(low[b], high[b]) if j % 3 != 1}}, 3)
"""


def kernels(dynamic):
    return load_text(SPECS.format(dynamic=", dynamic=[N]" * dynamic))


def awkward(length, dtype=F32):
    """Rows of distinct keys, of many ties, of NaN and infinities among zeros of both signs, and of NaN alone."""
    x = normal(4, length)
    x[1] = np.round(x[1] * 2)
    x[2] = np.random.default_rng(length).choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, -1.5], length)
    x[3] = np.nan
    return x.astype(dtype)


def best_of(keys):
    return min(np.flatnonzero(keys == np.nanmax(keys, initial=-np.inf)), default=-1)


def padded(indices, count):
    return [*indices[:count], *[-1] * (count - len(indices))]


def cutoff_of(keys, weights, mass):
    keys, weights = keys[~np.isnan(keys)], weights[~np.isnan(keys)]
    levels, which = np.unique(keys, return_inverse=True)
    above = np.bincount(which, weights, len(levels))[::-1].cumsum()[::-1]
    return levels[above >= mass].max(initial=-np.inf)


@pytest.mark.parametrize(("dynamic", "lengths"), [(False, [1]), (False, [70]), (True, [0, 5, 2049, 16500])])
@on("reference", "webgpu")
def test_argmax_is_the_lowest_index_of_the_greatest_key(dynamic, lengths, backend):
    for x in map(awkward, lengths):
        high, low = call(kernels(dynamic).extremes, backend, x)
        assert high.tolist() == [best_of(row) for row in x]
        assert low.tolist() == [best_of(-row) for row in x]


@pytest.mark.parametrize(
    ("dynamic", "sizes"),
    [(False, [(5, 7), (5, 0)]), (False, [(600, 3), (600, 65)]), (True, [(0, 2), (3, 4), (4100, 5), (300, 66)])],
)
@on("reference", "vulkan")
def test_first_positions(dynamic, sizes, backend):
    for length, count in sizes:
        x = awkward(length)
        want = [padded(np.argsort(row, kind="stable").tolist(), count) for row in x]
        assert call(kernels(dynamic).first, backend, x, count).tolist() == want


@pytest.mark.parametrize(("dynamic", "lengths"), [(False, [33]), (False, [256]), (True, [1, 64, 65, 257, 1025])])
@on("reference", "webgpu")
def test_whole_order(dynamic, lengths, backend):
    for length in lengths:
        x = awkward(length, np.float16)
        assert (call(kernels(dynamic).ordered, backend, x) == np.argsort(x, kind="stable")).all()


@pytest.mark.parametrize(("dynamic", "lengths"), [(False, [70]), (True, [0, 1, 100, 9001])])
@on("reference", "vulkan")
def test_cutoff(dynamic, lengths, backend):
    for length in lengths:
        x = awkward(length)
        w = np.random.default_rng(0).integers(0, 4, x.shape).astype(F32) / 4  # whose sums are exact
        for masses in ([1, 5, 5, 1], [0, 0, w[2].sum() * 0.6, 0], [w[0].sum(), w[1].sum() + 1, 0, np.inf]):
            got = call(kernels(dynamic).threshold, backend, x, w, np.array(masses, F32))
            assert got.tolist() == [cutoff_of(*row) for row in zip(x, w, masses, strict=True)]


@on("vulkan")
def test_cutoff_of_keys_that_crowd_a_few_lanes(backend):
    x = normal(2, 20000)
    x[0, 7::4096] += 10
    x[1, :64] += 10
    got = call(kernels(True).threshold, backend, x, np.ones_like(x), np.array([4, 40], F32))
    assert got.tolist() == [np.sort(x[0])[-4], np.sort(x[1])[-40]]


@on("triton")
def test_cutoff_on_the_very_edge_does_not_follow_the_padding_or_the_batch(backend):
    x, w = normal(1, 304).repeat(6, 0), np.abs(normal(1, 304, seed=1)).repeat(6, 0)
    edges = w[0, np.argsort(-x[0])].cumsum(dtype=F32)[[3, 20, 50, 110, 200, 290]]
    want = call(kernels(True).threshold, backend, x, w, edges)
    more = (np.pad(x, [(0, 0), (0, 8001)], constant_values=0.3), np.pad(w, [(0, 0), (0, 8001)]))
    assert_same_bits(call(kernels(True).threshold, backend, more[0][2:5], more[1][2:5], edges[2:5]), want[2:5])


@pytest.mark.parametrize(("dynamic", "count"), [(False, 4), (True, 70)])
@on("reference", "triton")
def test_ranges_from_tensors_and_filters(dynamic, count, backend):
    """Past the ends of `x` the keys are zeros, so a range may be longer than any tensor."""
    x, low, high = normal(5, 80), ints(0, 10, 30, -4, 70), ints(80, 12, 20, 9, 160)
    best, order, third = call(kernels(dynamic).ragged, backend, x, low, high, count)
    for b in range(5):
        at = np.array([j for j in range(low[b], high[b]) if j % 3 != 1], int)
        keys = np.where((at >= 0) & (at < 80), x[b, at % 80], 0)
        assert best[b] == (at[keys.argmax()] if len(at) else -1)
        assert order[b].tolist() == padded(at[np.argsort(keys, kind="stable")].tolist(), count)
        assert third[b] == cutoff_of(keys, np.ones(len(at)), 3)


@pytest.mark.parametrize("length", [9, 130])
@on("reference", "vulkan")
def test_integer_keys_keep_all_their_bits(length, load, backend):
    kernel = load("""
        @kernel
        def k(x: i32[N], *, order: out(i32[N]), found: out(i32[5])):
            order[i] = argsort(x[j] for j in N if j != 1)[i]
            some[i] = cutoff({x[j]: 1 for j in N}, 2 if i == 2 else N if i == 3 else N + 1)
            found[i] = argmax(x[j] for j in N) if i == 0 else argmin(x[j] for j in N) if i == 1 else some[i]
    """).k
    x = np.resize(ints(2**30 + 1, 5, 2**30, 2**31 - 1, -(2**31), -(2**31) + 1, 2**31 - 2, -1, 0), length)
    order, found = call(kernel, backend, x)
    assert order.tolist() == [*(j for j in np.argsort(x, kind="stable") if j != 1), -1]
    assert found.tolist() == [3, 4, np.sort(x)[-2], -(2**31), -(2**31)]


@pytest.mark.parametrize("backend", ["reference", "vulkan"])
@pytest.mark.parametrize("length", [12, 70])
def test_keys_of_f64_keep_all_their_bits(length, load, backend):
    kernel = load("""
        @kernel
        def k(x: f32[N], *, order: out(i32[N]), best: out(i32[1]), third: out(f32[1])):
            key[j] = 1 + f64(x[j]) * 2.0**-40
            order[i] = argsort(key[j] for j in N)[i]
            best[0] = argmax(key[j] for j in N)
            third[0] = (cutoff({key[j]: 1 for j in N}, 3) - 1) * 2.0**40
    """).k
    x = np.random.default_rng(0).permutation(length).astype(F32)
    x[x == 2] = np.nan
    order, best, third = call(kernel, backend, x)
    assert (order.tolist(), best[0], third[0]) == (np.argsort(x).tolist(), np.nanargmax(x), length - 3)


@on("reference", "triton")
def test_choices_among_products_and_inside_other_reductions(load, backend):
    kernel = load("""
        @kernel(batch=B, dynamic=[N])
        def k(q: f32[B, D], keys: f32[N, D], v: f32[N, D], *, near: out(i32[B]), y: out(f32[B, D]), z: out(f32[B])):
            score[b, n] = sum(q[b, d] * keys[n, d] for d in D)
            near[b] = argmax(score[b, n] for n in N)
            y[b, d] = sum(v[argsort(-score[b, n] for n in N)[i], d] for i in range(3))
            z[b] = cutoff({score[b, n]: 1 for n in N}, 5)
    """).k
    q, keys, v = (np.round(normal(rows, 16, seed=seed) * 8) for seed, rows in enumerate([3, 150, 150]))
    near, y, z = call(kernel, backend, q, keys, v)
    order = np.argsort(-q @ keys.T, kind="stable")
    assert (near == order[:, 0]).all()
    assert (y == v[order[:, :3]].sum(1)).all()
    assert (z == np.sort(q @ keys.T)[:, -5]).all()


@on("reference", "triton")
def test_a_key_that_is_computed_reaches_its_own_cutoff(load, backend):
    kernel = load("""
        @kernel(batch=B, dynamic=[N])
        def k(x: f32[B, N], k: i32[B], *, kept: out(i32[B]), top: out(f32[B])):
            key[b, j] = x[b, j] / 0.7 + 0.1
            least[b] = cutoff({key[b, j]: 1 for j in N}, k[b])
            kept[b] = sum(1 for j in N if key[b, j] >= least[b])
            top[b] = max(key[b, j] for j in N if key[b, j] > least[b])
    """).k
    x = normal(4, 17000)
    kept, top = call(kernel, backend, x, ints(1, 2, 50, 17001))
    assert kept.tolist() == [1, 2, 50, 17000]
    assert top == pytest.approx([-np.inf, *x[1:].max(1) / 0.7 + 0.1])


@on("reference", "vulkan")
def test_probabilities_reach_their_own_cutoff(load, backend):
    """The passes that compare them would each add up the softmax's weights in an order of their own."""
    kernel = load("""
        @kernel(batch=B, dynamic=[N])
        def k(x: f32[B, N], *, kept: out(bool[B, N])):
            p[b, j] = exp(x[b, j]) / sum(exp(x[b, m]) for m in N)
            kept[b, j] = p[b, j] >= cutoff({p[b, m]: 1 for m in N}, 3)
    """).k
    x = normal(12, 9000)
    assert (call(kernel, backend, x) == (x >= np.sort(x)[:, -3:-2])).all()


@on("reference", "triton")
def test_cutoff_over_nested_clauses(load, backend):
    kernel = load("""
        @kernel
        def k(x: f32[N, N], *, y: out(f32[6])):
            y[i] = cutoff({x[r, c]: 1 for r in range(1, N) for c in range(r - 1, N) if c != 3}, i * 4)
    """).k
    x = normal(6, 6)
    keys = np.array([x[r, c] for r in range(1, 6) for c in range(r - 1, 6) if c != 3])
    assert call(kernel, backend, x).tolist() == [cutoff_of(keys, np.ones(len(keys)), i * 4) for i in range(6)]


@pytest.mark.parametrize("dynamic", ["", ", dynamic=[N]"])
@on("reference", "triton")
def test_choices_of_a_state(dynamic, load, backend):
    kernel = load(f"""
        @kernel(batch=B{dynamic})
        def k(x: f32[B, N], *, taken: out(i32[B, 3]), second: out(i32[B, 3]), level: out(f32[B, 3])):
            s: state(f32[B, N])
            s[b, j] = x[b, j]
            for t in 3:
                taken[b, t] = argmax(s[b, j] for j in N)
                second[b, t] = argsort(-s[b, j] for j in N)[1]
                level[b, t] = cutoff({{s[b, j]: 1 for j in N}}, 2)
                s[b, j] = -100 if j == argmax(s[b, m] for m in N) else s[b, j]
    """).k
    x = normal(2, 20)
    taken, second, level = call(kernel, backend, x)
    assert (taken == np.argsort(-x)[:, :3]).all()
    assert (second == np.argsort(-x)[:, 1:4]).all()
    assert (level == -np.sort(-x)[:, 1:4]).all()


@on("webgpu")
def test_sorting_in_place(load, backend):
    kernel = load("""
        @kernel(batch=B, dynamic=[N])
        def k(x: inout(f32[B, N])):
            order[b, i] = argsort(x[b, j] for j in N)[i]
            x[b, i] = x[b, order[b, i]]
    """).k
    x = normal(3, 301)
    assert (call(kernel, backend, x) == np.sort(x)).all()


def test_the_words_are_not_reserved(load):
    kernel = load("""
        def argmax(a):
            return a + 1

        @kernel
        def k(argsort: f32[N], cutoff: f32, *, argmin: out(f32[N])):
            argmin[n] = argmax(argsort[n]) * cutoff
    """).k
    assert call(kernel, "reference", np.ones(2, F32), 3).tolist() == [6, 6]


def schedules_launched(name, **values):
    plan = plan_for(elaborate(kernels(True)[name].spec, Variant()), HOPPER)
    return [launch.kernel.schedule for launch in plan.launches({"B": 1, **values})]


def test_the_first_few_take_no_sort_and_a_sort_takes_passes_in_the_log_of_its_length():
    assert schedules_launched("first", N=2**20, count=64) == ["rows"] * 3
    assert schedules_launched("ordered", N=2**10).count("sort") == 7
    assert schedules_launched("ordered", N=2**20).count("sort") == 17
