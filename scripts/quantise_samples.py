"""Writes tests/kernels/llama_cpp_blocks.npz: a few rows in each of the library's formats, quantised by llama.cpp.

    python scripts/quantise_samples.py PATH/TO/libggml-base.so

The stored file came from llama.cpp b9222 (ggml 0.12.0).
"""

import ctypes
import sys
from pathlib import Path

import gguf
import numpy as np

from deg.compiler.front.parser import library_formats

OUTPUT = Path(__file__).resolve().parent.parent / "tests/kernels/llama_cpp_blocks.npz"


def weights() -> np.ndarray:
    """Plain weights; outliers; one sign, with a run of zeros; and values whose f16 scales are subnormal."""
    rows = np.random.default_rng(0).standard_normal((4, 512)) * [[0.02], [0.02], [1], [1e-4]]
    rows[1, ::37] *= 50
    rows[2] = np.abs(rows[2]) * (np.arange(512) >= 288)
    return rows.astype(np.float32)


def main(library: str) -> None:
    quantise, source = ctypes.CDLL(library).ggml_quantize_chunk, weights()
    quantise.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    quantise.restype = ctypes.c_size_t
    arrays: dict = {"source": source}
    for name in library_formats():
        kind = gguf.GGMLQuantizationType[name.upper()]
        blocks = arrays[name] = np.zeros(gguf.quant_shape_to_byte_shape(source.shape, kind), np.uint8)
        written = quantise(kind, source.ctypes.data, blocks.ctypes.data, 0, *source.shape, None)
        assert written == blocks.nbytes
    np.savez_compressed(OUTPUT, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
