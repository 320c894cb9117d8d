"""Sorts, selections, cutoffs and running sums, built ahead of time and run in the browser."""

import numpy as np
from calls import normal
from harness import build_text
from support import parse_text

from deg.samples import poison

SPEC = """
    @kernel(batch=B, dynamic=[N])
    def orders(x: f32[B, N], count: i32, *, order: out(i32[B, count]), third: out(f32[B]), high: out(f32[B, N])):
        order[b, i] = argsort(x[b, j] for j in N)[i]
        third[b] = cutoff({x[b, j]: 1 for j in N}, 3)
        high[b, i] = max(x[b, j] for j in range(i + 1))
"""


def test_one_build_serves_a_selection_and_a_sort(open_session, tmp_path):
    session, spec, x = open_session(build_text(tmp_path, SPEC)), parse_text(SPEC)["orders"], normal(2, 2500)
    for count in (3, 2500):
        outputs = {"order": poison((2, count), np.dtype("i4")), "third": x[:, 0] * np.nan, "high": x * np.nan}
        got = session.call(spec, {"x": x, "count": count, **outputs})
        assert (got["order"] == np.argsort(x, kind="stable")[:, :count]).all()
        assert (got["third"] == np.sort(x)[:, -3]).all()
        assert (got["high"] == np.maximum.accumulate(x, 1)).all()
