"""Every code of the 8-bit floats, the values at which rounding changes, and a spec that converts them."""

import numpy as np

from deg.compiler.dtypes import DTYPES

SPEC = """
@kernel(dynamic=[N, M])
@case(N=8, M=8, T=e4m3)
@case(N=8, M=8, T=e5m2)
def convert(
    codes: T[N], x: f32[M], absent: T[N] = 1000, *,
    wide: out(f32[N]), copy: out(T[N]), filled: out(f32[N]), stored: out(T[M]), rounded: out(f32[M]),
):
    wide[n] = codes[n]
    copy[n] = codes[n]
    filled[n] = absent[n + 1]
    stored[m] = x[m]
    rounded[m] = T(x[m])
"""


def samples(dtype):
    """All codes; and each value and tie with its neighbours in f32, with some that are too large."""
    codes = np.arange(256, dtype=np.uint8).view(DTYPES[dtype].numpy)
    sizes = codes[:128].astype(np.float32)
    sizes = sizes[np.isfinite(sizes)]
    points = np.concatenate([sizes[1:], (sizes[1:] + sizes[:-1]) / 2, sizes[-1] * np.float32([1.04, 1.1, 2, 1e30])])
    x = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf), [0, 1e-30, np.inf, np.nan]])
    return codes, np.concatenate([x, -x]).astype(np.float32)


def nearest(x, dtype):
    """ml_dtypes rounds to even, but does not saturate."""
    return np.clip(x, -DTYPES[dtype].largest, DTYPES[dtype].largest).astype(DTYPES[dtype].numpy)


def assert_same_values(got, want):
    got, want = np.asarray(got).astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


def check_conversions(dtype, wide, copy, filled, stored, rounded):
    codes, x = samples(dtype)
    assert_same_values(wide, codes)
    assert copy.tobytes() == codes.tobytes()
    assert_same_values(filled, nearest(np.array([1000] * 255 + [0]), dtype))
    assert_same_values(stored, nearest(x, dtype))
    assert_same_values(rounded, nearest(x, dtype))
