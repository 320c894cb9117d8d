"""Starts a loaded Triton kernel through CUDA's own call, with all but its addresses and stream packed beforehand."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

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
    return not (extras or about.instrumentation_mode)


def starter(kernel: Any, groups: int, buffers: int, parameters: Sequence[float | int]) -> Callable[..., None]:
    """A function of a stream and the buffers' addresses. Only one thread may use it."""
    about, launch = kernel.metadata, _driver().cuLaunchKernelEx
    words = (ctypes.c_uint64 * (buffers + len(parameters) + _HIDDEN))()
    for place, value in enumerate(parameters, buffers):
        struct.pack_into("f" if isinstance(value, float) else "i", words, 8 * place, value)
    arguments = (ctypes.c_void_p * len(words))(*(ctypes.addressof(words) + 8 * place for place in range(len(words))))
    overlap = ctypes.pointer(_Attribute(_MAY_OVERLAP, 1))
    block = 32 * about.num_warps, 1, 1
    configuration = _Configuration((groups, 1, 1), block, about.shared, None, overlap, about.launch_pdl)
    fill = struct.Struct(f"{buffers}Q").pack_into
    settings, function = ctypes.byref(configuration), ctypes.c_void_p(kernel.function)

    def start(stream: int, *addresses: int) -> None:
        fill(words, 0, *addresses)
        configuration.stream = stream
        if status := launch(settings, function, arguments, None):
            text = ctypes.c_char_p()
            _driver().cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")

    return start


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
