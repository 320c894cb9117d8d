"""Has Triton compile a function so that it is right, and fits the GPU.

Generated modules do the same for themselves (`templates/build/binder.py.jinja`).
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from triton import OutOfResources, knobs

_choosing = threading.Lock()  # the choice of assembler is the whole process's


@contextlib.contextmanager
def sound_assembler(architecture: str) -> Iterator[None]:
    """ptxas 12.8 gives wrong code for Hopper where matrices of two layouts take turns in the same shared memory.

    It addresses the second through a register that it never set. Triton 3.6 uses it, but ships 12.9 for later GPUs.
    """
    with _choosing, knobs.nvidia.scope():
        if architecture == "sm_90" and knobs.nvidia.ptxas.version == "12.8":
            knobs.nvidia.ptxas = knobs.nvidia.ptxas_blackwell.path
        yield


def load(jitted: Any, arguments: Sequence[Any], options: Mapping[str, Any], architecture: str) -> Any:
    """The compiled kernel, with the most stages that fit. They change no bit.

    The rules allow for the matrices alone. Triton may also stage a bias, or an operand before it is converted.
    """
    try:
        with sound_assembler(architecture):
            kernel = jitted.warmup(*arguments, grid=(1,), **options)
        kernel[(1, 1, 1)]  # loads it
    except OutOfResources:
        if options["num_stages"] == 1:
            raise
        return load(jitted, arguments, {**options, "num_stages": options["num_stages"] - 1}, architecture)
    return kernel
