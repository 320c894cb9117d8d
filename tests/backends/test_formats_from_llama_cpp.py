"""The library's formats, on blocks that llama.cpp quantised. scripts/quantise_samples.py makes them."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ROOT

import deg
from deg.compiler.front.parser import library_formats

with np.load(ROOT / "tests/kernels/llama_cpp_blocks.npz") as file:
    BLOCKS = dict(file)


@pytest.mark.parametrize("name", library_formats())
def test_values_are_those_that_gguf_reads(name, backend):
    got = deg.ops.embedding(deg.packed(BLOCKS[name], name), [0, 1, 2, 3], backend=backend)
    assert_array_equal(got, gguf.dequantize(BLOCKS[name], gguf.GGMLQuantizationType[name.upper()]))
    source = BLOCKS["source"][:3]
    assert (np.linalg.norm(got[:3] - source, axis=1) < 0.35 * np.linalg.norm(source, axis=1)).all()
