"""`sample`'s filters keep the tokens that transformers keeps, and `route` copes with awkward logits."""

import numpy as np
import pytest
from calls import call, ints, normal
from support import F32, HOPPER, library, on

import deg
from deg.backends.code import plan_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant


def drawn(device, logits, temperature, top_k, top_p, min_p, rows):
    """The tokens of so many seeds."""
    options = (np.full(rows, value, dtype) for value, dtype in ((top_k, np.int32), (top_p, F32), (min_p, F32)))
    seeds = np.arange(rows, dtype=np.int32)
    logits = np.tile(np.asarray(logits, F32), (rows, 1))
    return call(deg.ops.sample, device, logits, np.full(rows, temperature, F32), seeds, seeds * 0, *options)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 5, 1, 0), (2, 0, 0.4, 0), (0.5, 0, 1, 0.2), (1.5, 12, 0.7, 0), (3, 20, 0.9, 0.6), (1, 99, 0.01, 1)],
)
def test_the_tokens_drawn_are_those_that_transformers_keeps(temperature, top_k, top_p, min_p):
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = normal(40)
    scores = torch.from_numpy(logits[None] / temperature)
    for warper in (TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    tokens, want = drawn("reference", logits, temperature, top_k, top_p, min_p, 4000), scores[0].softmax(0).numpy()
    assert {*tokens} == {*np.flatnonzero(want)}
    assert np.bincount(tokens, minlength=40) / 4000 == pytest.approx(want, abs=0.025)


@on("reference", "vulkan")
def test_filters_at_their_edges(backend):
    """Each row has its own options, and none of them changes a token that it would have kept."""
    nan, inf = np.nan, np.inf
    rows = [  # logits, temperature, top_k, top_p, min_p, the tokens kept
        ([0, 3, 1, 1, 1, -2], 99, 2, 1, 0, [1, 2, 3, 4]),
        ([1, 1, 0, 1, -1, 1], 9, 0, 0.1, 0, [0, 1, 3, 5]),
        ([2, 2, 0, 0, 1, 2], 1, 0, 1, 1, [0, 1, 5]),
        ([0, 1, 5, 4, 3, 2], 9, -1, 0, 0, [2]),
        ([0, 1, 5, 4, 3, 2], 0, 3, 0.5, 0.1, [2]),
        ([0, 1, 5, 4, 3, 2], 9, 0, 1, 7, [2]),
        ([nan, 1, -inf, 2, nan, 0], 99, 5, 0.9999, 1e-9, [1, 3, 5]),
        ([0, inf, 1, 2, 3, 4], 1, 3, 0.9, 0.1, [1]),
        ([nan, -inf, nan, -inf, nan, nan], 1, 2, 0.5, 0.5, []),
    ]
    logits, temperature, top_k, top_p, min_p, kept = zip(*rows * 2, strict=True)
    seeds = np.arange(len(kept), dtype=np.int32)
    rest = np.array(temperature, F32), seeds, seeds
    options = ints(*top_k), np.array(top_p, F32), np.array(min_p, F32)
    masked = np.where([np.isin(range(6), some) for some in kept], logits, -inf).astype(F32)
    got = call(deg.ops.sample, backend, np.array(logits, F32), *rest, *options)
    assert got.tolist() == call(deg.ops.sample, backend, masked, *rest).tolist()


@pytest.mark.parametrize(
    ("absent", "schedules"),
    [
        ("top_k top_p min_p", "rows rows"),
        ("top_p min_p", "rows sieve rows rows"),
        ("min_p", "rows sieve rows sieve rows rows"),
    ],
)
def test_a_filter_that_is_left_out_costs_nothing(absent, schedules):
    plan = plan_for(elaborate(library()["sample"], Variant(absent=frozenset(absent.split()))), HOPPER)
    launches = plan.launches(values := {"B": 1, "V": 151936})
    assert [one.kernel.schedule for one in launches] == schedules.split()
    assert launches[0].groups >= 19
    assert sum(plan.scratch_bytes(launches, values).values()) < 151936 // 8


def test_route_with_ties_and_experts_that_are_ruled_out(backend):
    logits = np.zeros((4, 24), F32)
    logits[1], logits[2], logits[3, [7, 2]] = -np.inf, np.nan, np.inf
    logits[1:3, 9] = -1000
    expert, weight = call(deg.ops.route, backend, logits, 3)
    assert expert.tolist() == [[0, 1, 2], [9, 0, 1], [9, 0, 1], [2, 7, 0]]
    assert weight == pytest.approx(np.array([[1 / 3] * 3, [1, 0, 0], [1, 0, 0], [0.5, 0.5, 0]]))
    with pytest.raises(deg.ArgumentError, match="only E experts"):
        call(deg.ops.route, backend, logits, 25)
