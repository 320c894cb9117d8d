"""deg: one spec, fast and batch-invariant kernels on Triton, Vulkan and WebGPU.

y = deg.ops.rms_norm(x, w)          # the library's kernels
mine = deg.load("my_kernels.deg")   # your own
"""

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from deg.compiler.errors import ArgumentError, BackendError, Error, SpecError, UnsupportedError

if TYPE_CHECKING:
    from deg.compiler.formats.format import Format
    from deg.integrations.patching import Patch
    from deg.kernels import Kernel, Library, load, packed
    from deg.runtime.device import Array, Device, Graph
    from deg.runtime.discovery import device, devices
    from deg.runtime.packed import Packed
    from deg.runtime.trace import trace

    ops: Library

__all__ = [
    "ArgumentError", "Array", "BackendError", "Device", "Error", "Format", "Graph", "Kernel", "Library", "Packed",
    "SpecError", "UnsupportedError", "device", "devices", "load", "ops", "packed", "patch", "trace",
]  # fmt: skip

# Every module of deg imports this one first, so the rest is loaded only when it is asked for.
_HOMES = {
    "deg.kernels": ("Kernel", "Library", "load", "packed"),
    "deg.compiler.formats.format": ("Format",),
    "deg.runtime.packed": ("Packed",),
    "deg.runtime.device": ("Array", "Device", "Graph"),
    "deg.runtime.discovery": ("device", "devices"),
    "deg.runtime.trace": ("trace",),
}


def patch(
    model: Any, backend: str | None = None, *, layers: Mapping[type, Callable[..., Any]] | None = None
) -> "Patch":
    """Runs a transformers model on deg's kernels, in place, with the weights that it has. It can still be trained.

    A sequence's logits then have the same bits alone, padded or packed. `backend` is as for a kernel. `layers` gives
    the `forward(module, ...)` for classes of your own. The result says what was swapped and what was left, and has
    `check()` and `undo()`.
    """
    try:
        from deg.integrations.patching import patch_model
    except ImportError as error:
        raise BackendError(f"{error}; `deg.patch` needs `pip install 'deg-compile[transformers]'`") from None
    return patch_model(model, backend, layers or {})


def __getattr__(name: str) -> Any:
    if name == "ops":
        found = importlib.import_module("deg.kernels").library()
    elif home := next((module for module, names in _HOMES.items() if name in names), None):
        found = getattr(importlib.import_module(home), name)
    else:
        raise AttributeError(f"module 'deg' has no attribute '{name}'")
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return __all__
