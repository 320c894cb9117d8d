"""Where steps of a recurrence store to the same element, the later step wins."""

import numpy as np
import pytest
from calls import assert_close, call, ints, normal

from deg.backends.code import plan_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.target import Target

SPEC = """
    @kernel(batch=B, dynamic=[L])
    def stored(x: f32[B, L, D], start: i32[B], length: i32[B], at: i32[D], *, y: out(f32[R, W])):
        s: state(f32[B, D])
        for t in L:
            s[b, d] += x[b, t, d]
            if t < length[b]:
                y[{}] = s[b, d]
"""
B, L, D = 3, 4, 70
START, LENGTH, AT = ints(2, 0, 5), ints(4, 4, 2), np.arange(D, dtype=np.int32)[::-1].copy()

# Whether the state stays in registers.
PLACES = {
    "b, t + d": False,
    "b + t, d": False,
    "b, (t + d) % D": False,
    "b, at[d] + t": True,
    "start[b] + t, d": True,
    "at[b * 3 + t] % 11, d": True,
    "b, d": True,
    "b * L + t, d": True,
    "b, t * D + d": True,
    "b, d * L + t": True,
    "t % 2 * B + b, d": False,
    "t, at[d] + b * D": True,
}


def text_for(place):
    """No subscript is bare, so each index keeps the range that it has in the state."""
    return SPEC.format(", ".join(f"0 + {one}" for one in place.split(", ")))


@pytest.mark.parametrize("place", list(PLACES)[:6])
def test_the_later_step_wins(place, load, backend):
    x, want = normal(B, L, D), np.zeros((12, 300), np.float32)
    for t, b, d in np.ndindex(L, B, D):
        if t < LENGTH[b]:
            want[eval(place, dict(b=b, t=t, d=d, D=D, start=START, at=AT))] = x[b, : t + 1, d].sum()
    kernel = load(text_for(place)).stored
    assert_close(call(kernel, backend, x, START, LENGTH, AT, y=np.full_like(want, np.nan)), want)


@pytest.mark.parametrize("place", PLACES)
def test_stores_that_cannot_meet_keep_the_state_in_registers(place, load):
    program = elaborate(load(text_for(place)).stored.spec, Variant((("D", D), ("R", 12), ("W", 300))))
    assert any(one.schedule == "scan" for one in plan_for(program, Target("wgsl")).kernels) == PLACES[place]
