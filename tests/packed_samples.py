"""Random blocks of every format that the tests use, with their values by means that share nothing with deg."""

from functools import cache

import gguf
import ml_dtypes
import numpy as np
from support import ROOT

import deg

# Where each block has its 16-bit scales.
GGUF = {
    "q4_0": [0], "q4_1": [0, 2], "q5_0": [0], "q5_1": [0, 2], "q8_0": [0], "q2_k": [80, 82], "q3_k": [108],
    "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208], "iq4_nl": [0], "iq4_xs": [0], "mxfp4": [],
}  # fmt: skip
NF4 = [
    -1,
    -0.6962,
    -0.5251,
    -0.3949,
    -0.2844,
    -0.1848,
    -0.0911,
    0,
    0.0796,
    0.1609,
    0.2461,
    0.3379,
    0.4407,
    0.5626,
    0.723,
    1,
]


def _field(blocks, start, stop, dtype):
    return blocks[:, start:stop].copy().view(dtype).astype(np.float64)


def _entries(raw, width):
    bits = np.unpackbits(raw, axis=1, bitorder="little").reshape(len(raw), -1, width)
    return bits.astype(int) @ 2 ** np.arange(width)


def _nf4(blocks):
    return (
        _field(blocks, 0, 4, "f4")
        * np.float32(NF4)[_entries(blocks[:, 4:], 4).reshape(-1, 32, 2)[..., ::-1].reshape(-1, 64)]
    )


def _three_bits(blocks):
    scale, zero = np.split(_field(blocks, 0, 4, ml_dtypes.bfloat16), 2, 1)
    return (_entries(blocks[:, 4:], 3) - zero) * scale


def _sign_and_size(blocks):
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return _field(blocks, 8, 10, "f2") * np.r_[sizes, -sizes][np.hstack([blocks[:, :8] & 15, blocks[:, :8] >> 4])]


def _grid(blocks):
    rows = np.array([[1, 3, 5, 7], [7, 5, 3, 1], [1, 1, 7, 7], [3, 3, 3, 5]])[_entries(blocks[:, 2:4], 2)]
    return _field(blocks, 0, 2, "f2") * rows.reshape(-1, 32) * (1 - 2 * _entries(blocks[:, 4:], 1))


def _ternary(blocks):
    return _field(blocks, 8, 10, "f2") * np.hstack([blocks[:, :8].astype(int) // 3**n % 3 - 1 for n in range(5)])


def _palette(blocks):
    return np.take_along_axis(_field(blocks, 0, 8, "f2"), _entries(blocks[:, 8:], 2), 1)


def _wide_codes(blocks):
    return (_field(blocks, 2, 50, "i2") - _field(blocks, 0, 2, "i2")) / 4096


OWN = {
    "nf4": (_nf4, "f4", [0]), "three_bits": (_three_bits, ml_dtypes.bfloat16, [0, 2]),
    "sign_and_size": (_sign_and_size, "f2", [8]), "grid": (_grid, "f2", [0]), "ternary": (_ternary, "f2", [8]),
    "palette": (_palette, "f2", [0, 2, 4, 6]), "wide_codes": (_wide_codes, "f2", []),
    "bare_floats": (lambda blocks: _field(blocks, 0, 32, ml_dtypes.bfloat16), ml_dtypes.bfloat16, range(0, 32, 2)),
}  # fmt: skip


@cache
def format_of(name):
    return (deg.ops if name in GGUF else deg.load(ROOT / "tests/kernels/formats.deg"))[name]


def random_blocks(name, *shape, seed=0):
    """The bytes of a tensor of this shape, and its values."""
    format, generator = format_of(name), np.random.default_rng(seed)
    blocks = generator.integers(256, size=(int(np.prod(shape)) // format.values, format.block_bytes), dtype=np.uint8)
    _, dtype, places = OWN.get(name, (None, "f2", GGUF.get(name)))
    for place in places:
        scales = generator.uniform(0.002, 0.01, (len(blocks), 1)).astype(dtype).view(np.uint8)
        blocks[:, place : place + scales.shape[1]] = scales
    if name == "mxfp4":
        blocks[:, 0] = generator.integers(118, 126, len(blocks))
    return blocks.reshape(*shape[:-1], -1), values_of(name, blocks).astype(np.float32).reshape(shape)


def values_of(name, blocks):
    return OWN[name][0](blocks) if name in OWN else gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])


def sample(name, *shape, seed=0):
    """A packed tensor, and its values."""
    data, values = random_blocks(name, *shape, seed=seed)
    return deg.packed(data, name if name in GGUF else format_of(name)), values
