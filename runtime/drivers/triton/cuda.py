"""Starts loaded Triton kernels through CUDA's own call, with all but their addresses and stream packed beforehand."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from itertools import starmap
from typing import Any

Launch = tuple[Any, int, Sequence[int], Sequence[float | int]]
"""A loaded kernel, its count of workgroups, the places of its buffers among the addresses, and its parameters."""

_MAY_OVERLAP = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_HIDDEN = 2  # Triton ends every kernel's parameters with pointers to two kinds of scratch


class _Attribute(ctypes.Structure):
    """CUlaunchAttribute"""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_int), ("rest", ctypes.c_char * 60))


class _Configuration(ctypes.Structure):
    """CUlaunchConfig"""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


def is_simple(kernel: Any) -> bool:
    """Whether it is NVIDIA's, and needs nothing from Triton's launcher beyond its own arguments."""
    about = kernel.metadata
    extras = about.target.backend != "cuda" or about.global_scratch_size or about.profile_scratch_size
    return not (extras or about.instrumentation_mode) and _driver() is not None


def starter(launches: Sequence[Launch]) -> tuple[Callable[..., None], list[int]]:
    """A function of a stream and some addresses that starts them all, and their places. Only one thread may use it."""
    places = sorted({place for _, _, buffers, _ in launches for place in buffers})
    words = (ctypes.c_uint64 * (len(places) + sum(len(one[-1]) + _HIDDEN for one in launches)))()
    used, configurations, calls = len(places), [], []
    for kernel, groups, buffers, parameters in launches:
        for place, value in enumerate(parameters, used):
            struct.pack_into("f" if isinstance(value, float) else "i", words, 8 * place, value)
        own = range(used, used := used + len(parameters) + _HIDDEN)
        pointers = [ctypes.addressof(words) + 8 * word for word in (*map(places.index, buffers), *own)]
        about, overlap = kernel.metadata, ctypes.pointer(_Attribute(_MAY_OVERLAP, 1))
        block = 32 * about.num_warps, 1, 1
        configurations.append(_Configuration((groups, 1, 1), block, about.shared, None, overlap, about.launch_pdl))
        arguments = (ctypes.c_void_p * len(pointers))(*pointers)
        calls.append((ctypes.byref(configurations[-1]), ctypes.c_void_p(kernel.function), arguments, None))
    fill, driver = struct.Struct(f"{len(places)}Q").pack_into, _driver()
    launch = driver and driver.cuLaunchKernelEx  # with no launches, there need be no driver

    def start(stream: int, *addresses: int) -> None:
        fill(words, 0, *addresses)
        for configuration in configurations:
            configuration.stream = stream
        # No Python runs from the first launch to the last, so Ctrl-C cannot come between two. A failure ends them.
        for status in filter(None, starmap(launch, calls)):
            text = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")

    return start, places


@cache
def _driver() -> Any:
    """CUDA's driver, or None if it is not to be had by its usual name. Triton's launcher is then used."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    return library if hasattr(library, "cuLaunchKernelEx") else None
