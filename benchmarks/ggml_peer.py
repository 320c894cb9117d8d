"""The same work on ggml's Vulkan backend, which is what a Vulkan user would run instead.

It takes f32 activations, as in llama.cpp, and on some devices it rounds them to 8 bits or sums in f16.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import timing
from workloads import Workload

from deg.blocks import Blocks

_Kind = gguf.GGMLQuantizationType
_KINDS = {"float32": _Kind.F32, "float16": _Kind.F16, "int32": _Kind.I32}
_PRECISION_F32 = 10
_MOST_ROUTED = 512  # tokens: llama.cpp passes no more at once, and ggml aborts on thousands


class _Arena(ctypes.Structure):
    """ggml_init_params."""

    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_C = {"p": ctypes.c_void_p, "z": ctypes.c_size_t, "i": ctypes.c_int, "f": ctypes.c_float, "b": ctypes.c_bool}
_C |= {"s": ctypes.c_char_p, "a": _Arena}  # type: ignore[dict-item]
# Each function's result and parameters, from ggml.h, ggml-alloc.h and ggml-backend.h.
_FUNCTIONS = {
    "init": "pa", "free": "ip", "new_tensor": "ppiip", "new_graph": "pp", "build_forward_expand": "ipp",
    "mul_mat": "pppp", "mul_mat_id": "ppppp", "flash_attn_ext": "ppppppfff", "flash_attn_ext_set_prec": "ipi",
    "nelements": "zp", "backend_init_by_name": "pss", "backend_alloc_ctx_tensors": "ppp", "backend_buffer_free": "ip",
    "backend_tensor_set": "ippzz", "backend_tensor_get": "ippzz", "backend_graph_compute": "ipp",
    "nbytes": "zp", "backend_alloc_buffer": "ppz", "backend_buffer_get_base": "pp", "backend_tensor_alloc": "ippp",
}  # fmt: skip

Tensors = dict[str, Any]


def can_run(work: Workload) -> bool:
    if work.format and work.format.name.upper() not in _Kind.__members__:
        return False
    if work.kernel == "fork_attention":
        return not any(work.integers["plen"])
    return work.kernel in ("linear", "linear_small") or (
        work.kernel == "expert_linear" and work.sizes["S"] <= _MOST_ROUTED
    )


class Ggml:
    def __init__(self, prefix: Path) -> None:
        library = ctypes.CDLL(str(prefix / "lib" / "libggml.so.0"))
        self.c: dict[str, Any] = {
            name: ctypes.CFUNCTYPE(*[_C[letter] for letter in letters])((f"ggml_{name}", library))
            for name, letters in _FUNCTIONS.items()
        }
        self.backend = self.c["backend_init_by_name"](b"Vulkan0", None)
        if not self.backend:
            raise RuntimeError(f"the llama.cpp in {prefix} has no Vulkan backend, or that finds no GPU")

    def microseconds(self, work: Workload) -> float:
        sets = timing.sets_for(work)
        calls = timing.calls_for(work, sets)
        with self.graph(work, timing.host_arguments(work, "f16"), sets, calls) as (run, _):
            return timing.microseconds_a_call(run, lambda: None, calls)

    @contextmanager
    def graph(
        self, work: Workload, given: Tensors, sets: int, calls: int
    ) -> Iterator[tuple[Callable[[], int], Callable[[], np.ndarray]]]:
        """Gives a function that runs the calls and waits for them, and one that reads the last result."""
        c, uploads = self.c, []
        context = c["init"](_Arena(2**22, None, True))

        def declared(value: np.ndarray | Blocks) -> int:
            if isinstance(value, Blocks):
                kind, data = _Kind.__members__[value.format.name.upper()], value.raw
            else:
                kind, data = _KINDS[value.dtype.name], value
            extents = np.array(value.shape[::-1], np.int64)
            tensor = c["new_tensor"](context, kind, len(extents), extents.ctypes.data)
            uploads.append((tensor, np.ascontiguousarray(data)))
            return tensor

        operands, graph = _operands(work, given), c["new_graph"](context)
        copies = [[None if one is None else declared(one) for one in operands] for _ in range(sets)]
        memory = c["backend_alloc_ctx_tensors"](context, self.backend)
        results = [self.operation(work, context, copies[number % sets]) for number in range(calls)]
        # The results lie at one address, so each call waits for the last, as deg's do.
        output = c["backend_alloc_buffer"](self.backend, c["nbytes"](results[0]))
        if not (memory and output):
            raise RuntimeError("ggml is out of memory")
        for result in results:
            c["backend_tensor_alloc"](output, result, c["backend_buffer_get_base"](output))
            c["build_forward_expand"](graph, result)
        for tensor, data in uploads:
            c["backend_tensor_set"](tensor, data.ctypes.data, 0, data.nbytes)

        def read() -> np.ndarray:
            values = np.empty(c["nelements"](result), np.float32)
            c["backend_tensor_get"](result, values.ctypes.data, 0, values.nbytes)
            return values

        yield partial(c["backend_graph_compute"], self.backend, graph), read
        for buffer in (memory, output):
            c["backend_buffer_free"](buffer)
        c["free"](context)

    def operation(self, work: Workload, context: int, operands: list[int | None]) -> int:
        if work.kernel != "fork_attention":
            return self.c["mul_mat_id" if work.kernel == "expert_linear" else "mul_mat"](context, *operands)
        result = self.c["flash_attn_ext"](context, *operands, work.sizes["D"] ** -0.5, 0, 0)
        self.c["flash_attn_ext_set_prec"](result, _PRECISION_F32)
        return result


def _operands(work: Workload, given: Tensors) -> list[Any]:
    if work.kernel != "fork_attention":
        return [given["w"], given["x"].astype(np.float32), *([given["expert"]] if "expert" in given else [])]
    queries, keys = work.sizes["L"], work.sizes["CAP"]
    future = np.arange(keys) > np.arange(keys - queries, keys)[:, None]
    mask = np.where(future, np.float16(-np.inf), np.float16(0)) if queries > 1 else None
    return [given["q"].astype(np.float32).swapaxes(1, 2), given["ok"], given["ov"], mask]
