"""Kernels that nobody tuned for keep their bits as the batch, the padding and the layout change.

A test is one spec on one backend. On a GPU the sizes are larger, and DEG_TEST_SEEDS=100:600 runs more.
"""

import invariance
import pytest
import random_kernels
import random_sequences
from calls import adjusted
from support import COMPILED_BACKENDS, has_gpu, seeds

import deg
from deg.backends.triton import tiles
from deg.compiler.passes import long_sums

COUNTS = {
    "product": (1, 17, 33, 65, 129, 300, 700, 2100),
    "attention": (1, 3, 9, 17, 40, 130, 1100),
    "recurrence": (1, 8, 140),
}


def in_any_batch(kind, seed, counts, load, device):
    text, case = getattr(random_kernels, kind)(seed, counts[-1])
    print(text, {name: value for name, value in case.items() if name != "pos"})
    invariance.check_batches(load(text).random, device, counts[:-1], **case)


def sequences(seed, load, backend, monkeypatch):
    """With one core, a software device takes the chunks of a prefill in turn, as a GPU does those of a large one."""
    software = deg.device(backend).software
    if software:
        monkeypatch.setattr(tiles, "_SPLIT", 64)  # Triton's interpreter is slow
    text, calls = random_sequences.attention(seed, tiles._SPLIT if backend == "triton" else 512, not software)
    print(text)
    invariance.check_scene(load(text).random, adjusted(backend, cores=1) if software else backend, calls)


def sums(seed, load, backend, monkeypatch):
    software = deg.device(backend).software
    if software:
        monkeypatch.setattr(long_sums, "PART", 256)
    text, calls = random_sequences.sums(seed, long_sums.PART, not software)
    print(text)
    invariance.check_scene(load(text).random, backend, calls)


def epilogues(seed, load, backend, _):
    counts = (1, 9, 40) if deg.device(backend).software else (1, 9, 17, 40, 130, 300, 700)
    in_any_batch("finished_product", seed, counts, load, backend)


def tuned_tiles(seed, load, backend, _):
    kind = list(COUNTS)[seed // len(COMPILED_BACKENDS) % len(COUNTS)]
    in_any_batch(kind, seed, COUNTS[kind], load, backend)


KINDS = [sequences, sums, epilogues, pytest.param(tuned_tiles, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", seeds(9 if has_gpu() else 2))
@pytest.mark.parametrize("backend", COMPILED_BACKENDS)
def test_rows_keep_their_bits(backend, seed, kind, load, monkeypatch):
    """Each backend takes other seeds, so that a short run sees more specs."""
    kind(seed * len(COMPILED_BACKENDS) + COMPILED_BACKENDS.index(backend), load, backend, monkeypatch)
