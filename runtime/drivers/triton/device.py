"""The `triton` backend: torch owns the memory and the streams, and Triton runs the generated functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton

from deg.compiler.errors import BackendError
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.target import Target
from deg.runtime import tensors
from deg.runtime.device import Array, Device
from deg.runtime.drivers.triton import support
from deg.runtime.drivers.triton.launch import Launches, failure
from deg.runtime.drivers.triton.shortcut import shortcut_for
from deg.runtime.interrupts import held
from deg.runtime.jobs import Example, Job, Runner, Shortcut, Step
from deg.runtime.layout import Layout, Shape

# The interpreter has no limits of its own, so it plans as a recent NVIDIA card would.
_INTERPRETER = Target("triton", "Triton's interpreter", "interpreter", shared_bytes=99 * 1024, f64=True)


def open_device(gpu: int | None = None, adjust: Callable[[Target], Target] | None = None) -> TritonDevice:
    """On the GPU with this number, or torch's current one."""
    if support.release_of(triton.__version__) < support.OLDEST_TRITON:
        raise BackendError(f"Triton {triton.__version__} is too old; install torch 2.11 or later, with its own Triton")
    if triton.knobs.runtime.interpret:
        place, target = torch.device("cpu"), _INTERPRETER
    elif not torch.cuda.is_available():
        raise BackendError(
            "torch sees no CUDA or ROCm GPU; install the GPU's driver and a build of torch for it, or set "
            "TRITON_INTERPRET=1 to run Triton's interpreter on the CPU"
        )
    else:
        try:
            place = torch.device("cuda", torch.cuda.current_device() if gpu is None else gpu)
            target = _target_of(place)
        except Exception as error:  # Triton builds its driver with the system's C compiler, which fails in many ways
            raise failure("Triton could not start", error) from error
    return TritonDevice(place, adjust(target) if adjust else target)


def _target_of(place: torch.device) -> Target:
    driver = triton.runtime.driver.active
    with torch.cuda.device(place):
        gpu = driver.get_current_target()
    limits = driver.utils.get_device_properties(place.index)
    return Target(
        "triton",
        torch.cuda.get_device_name(place),
        f"sm_{gpu.arch}" if gpu.backend == "cuda" else str(gpu.arch),
        cores=limits["multiprocessor_count"],
        shared_bytes=limits["max_shared_mem"],
        f64=True,
    )


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise failure(what, error) from error


class TritonDevice(Device):
    name = "triton"

    def __init__(self, place: torch.device, target: Target) -> None:
        super().__init__()
        self.place, self.target, self.software = place, target, place.type == "cpu"
        self.gpu, self._untried = place.index, support.untried()
        self.drawback = "it runs on the CPU" if self.software else support.lack_of_support(target.architecture)
        self.description = f"{target.name}, Triton {triton.__version__}"
        if self._untried:
            self.description += f" (slower launches: deg was not tried with {' or '.join(self._untried)})"

    @property
    def capacity(self) -> int | None:
        return super().capacity if self.software else torch.cuda.get_device_properties(self.place).total_memory

    def synchronize(self) -> None:
        if not self.software:
            with _reported("the GPU reported an error"):
                torch.cuda.synchronize(self.place)

    def holds(self, tensor: Any) -> bool:
        if isinstance(tensor, torch.Tensor):
            return tensor.device == self.place and not tensor.is_neg()  # a lazy negation is not in its memory
        return super().holds(tensor)

    def allocator(self, shape: Shape, dtype: str, like: Any) -> Callable[[], Any]:
        if not isinstance(like, torch.Tensor):
            return super().allocator(shape, dtype, like)
        place, element = self.place, tensors.torch_dtype(dtype)

        def allocate() -> torch.Tensor:
            try:
                return torch.empty(shape, dtype=element, device=place)
            except RuntimeError as error:
                raise failure(f"could not allocate {dtype}{list(shape)}", error) from error

        return allocate

    def allocate(self, size: int) -> tuple[torch.Tensor, int]:
        if size >= 2**63:
            raise BackendError(f"triton: out of memory for an array of {size:,} bytes")
        with _reported(f"could not allocate {size:,} bytes"):
            memory = torch.empty(size + -size % VECTOR_BYTES or VECTOR_BYTES, dtype=torch.uint8, device=self.place)
        return memory, memory.data_ptr()

    def clear(self, memory: torch.Tensor) -> None:
        with _reported("could not clear an array"):
            memory.zero_()

    def overwrite(self, array: Array, data: np.ndarray) -> None:
        # NumPy calls an array dense whatever the stride of an axis of 1, and torch refuses some.
        _copy([tensors.to_torch(data if data.flags.writeable and 1 not in data.shape else data.copy()), array])

    def download(self, array: Array) -> np.ndarray:
        with _reported("could not read an array"):
            return tensors.to_numpy(_forward_view(array)[0].to("cpu", copy=True))

    def copier(self, source: Layout, target: Layout) -> Runner:
        return _copy

    def prepare(self, job: Job) -> Runner:
        return Launches(job, self.target, self.place, public=bool(self._untried))

    def shortcut(self, example: Example) -> Shortcut | None:
        return None if self._untried else shortcut_for(example, self._thread)

    def replayer(self, steps: Sequence[Step]) -> Callable[[], None]:
        run_steps = super().replayer(steps)
        if self.software or not steps:
            return run_steps
        # Every kernel is loaded by now. Scratch comes from the graph's own pool, where one call reuses another's.
        graph = torch.cuda.CUDAGraph()
        with _reported("could not capture a CUDA graph"), torch.cuda.device(self.place):
            capture = torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local")
            with capture:
                run_steps()

        def replay() -> None:
            with _reported("could not replay a CUDA graph"):
                graph.replay()

        return replay


def _forward_view(operand: Array | torch.Tensor) -> tuple[torch.Tensor, set[int]]:
    """torch has no negative strides, so this gives a view with those axes reversed, and says which they are."""
    if not isinstance(operand, Array):
        return operand, set()
    layout = operand.layout
    first = (layout.bounds[0] - operand.base) // layout.itemsize
    elements = operand.memory.view(tensors.torch_dtype(layout.dtype))
    view = elements.as_strided(layout.shape, [abs(stride) for stride in layout.strides], first)
    return view, {axis for axis, stride in enumerate(layout.strides) if stride < 0}


def _copy(operands: Sequence[Any]) -> None:
    """Under inference mode any tensor can be written, and autograd records nothing."""
    (source, source_reversed), (target, target_reversed) = map(_forward_view, operands)
    flipped = sorted(source_reversed ^ target_reversed)
    with held, _reported("could not copy a tensor"), torch.inference_mode():
        target.copy_(source.flip(flipped) if flipped else source)
