"""What the tests share: where things are, and kernels from text."""

import gc
import os
import shutil
import sys
import tempfile
import textwrap
from functools import cache
from pathlib import Path

import pytest

import deg
from deg.compiler.dtypes import DTYPES
from deg.compiler.front.parser import load_specs, parse
from deg.compiler.front.source import Source
from deg.compiler.target import Target

ROOT = Path(__file__).resolve().parent.parent
SPECS = ROOT / "specs"

SHADER_BACKENDS = ("vulkan", "webgpu")
COMPILED_BACKENDS = ("triton", *SHADER_BACKENDS)
BACKENDS = ("reference", *COMPILED_BACKENDS)

HOPPER = Target("triton", architecture="sm_90", cores=132, shared_bytes=232448)

F32, F16, BF16 = (DTYPES[name].numpy for name in ("f32", "f16", "bf16"))


@cache
def has_gpu():
    """Whether torch sees a GPU. Importing it takes seconds, so that waits for a sign of a driver."""
    if not (shutil.which("nvidia-smi") or any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/kfd"))):
        return False
    import torch

    return torch.cuda.is_available()


@cache
def library():
    """The library's checked specs, by name."""
    return load_specs([SPECS])


def is_thorough():
    """Whether to run what a software driver is slow to compile."""
    return bool(os.environ.get("DEG_TEST_SLOW")) or has_gpu()


def in_turn(number):
    """Every backend, but that the two which share their shaders' algorithms take turns, unless the run is thorough."""
    return BACKENDS if is_thorough() else ("reference", "triton", SHADER_BACKENDS[number % 2])


def on(*usual):
    """Parametrises a test that is slow to compile by these backends; with a GPU or DEG_TEST_SLOW=1, by all."""
    return pytest.mark.parametrize("backend", BACKENDS if is_thorough() else usual)


def seeds(count):
    """For a property test. DEG_TEST_SEEDS=100:600 asks for others."""
    return range(*map(int, os.environ.get("DEG_TEST_SEEDS", f"0:{count}").split(":")))


def parse_text(text, path="test.deg"):
    """The checked specs in `text`, by name. It may be indented."""
    return parse(Source(path, textwrap.dedent(text).lstrip("\n")))


@cache
def load_text(text):
    """What `deg.load` gives for a file that holds `text`. It may be indented."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "test.deg")
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return deg.load(path)


def calls_in(action):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    gc.disable()  # or each expression that earlier tests left would count as a call, if it were freed meanwhile
    previous = sys.gettrace()
    sys.settrace(tally)
    try:
        action()
    finally:
        sys.settrace(previous)
        gc.enable()
    return count
