"""fp8, the integers of 16 and 32 bits, tables and the smaller functions, in a browser."""

import numpy as np
import pytest
from fp8_samples import SPEC, assert_same_values, check_conversions, nearest, samples
from harness import build_text

from deg.compiler.dtypes import FP8

MORE = f"""
SQUARES = {[n * n for n in range(300)]}

@kernel
@case(a=[1, 2, 3], extra=1)
def mix(
    a: i16[N], extra: i32, absent: u32[N] = 0xFFFFFFF0, small: f32 = log1p(expm1(N)), *,
    y: out(u32[N + [0, 2][extra]]),
):
    y[n] = SQUARES[a[n]] + ~bitcast(u16, f16(ceil(small - 0.5))) + absent[n]
"""


@pytest.fixture(scope="module")
def session(open_session, tmp_path_factory):
    return open_session(build_text(tmp_path_factory.mktemp("types"), SPEC + MORE))


@pytest.mark.parametrize("dtype", FP8)
def test_fp8(session, dtype):
    codes, x = samples(dtype)
    *results, made = session.run(
        """
        const [dtype, codes, words] = argument, x = new Float32Array(new Uint32Array(words).buffer);
        const stored = deg.tensor(new Uint8Array(codes), [256], dtype);
        const [wide, copy, ...rest] = deg.ops.convert(stored, deg.tensor(x, [x.length]));
        const floats = async (tensor) => [...new Uint32Array((await tensor.read()).buffer)];
        const bytes = [...new Uint8Array(await copy.readBytes())];
        return Promise.all([floats(wide), bytes, ...[...rest, deg.tensor(x, [x.length], dtype)].map(floats)]);
        """,
        [dtype, codes.view(np.uint8).tolist(), x.view(np.uint32).tolist()],
    )
    wide, _, *rest = (np.array(words, np.uint32).view(np.float32) for words in results)
    check_conversions(dtype, wide, np.array(results[1], np.uint8), *rest)
    assert_same_values(np.array(made, np.uint32).view(np.float32), nearest(x, dtype))


def test_integers_and_tables(session):
    got = session.run("return [...await deg.ops.mix(deg.tensor([299, -1, 7], [3], 'i16'), { extra: 1 }).read()]")
    assert got == [(value + ~0x4200) % 2**32 for value in (299**2 - 16, -16, 49 - 16, 0, 0)]
