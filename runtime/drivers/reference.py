"""The `reference` backend: the NumPy evaluator, behind the same interface as the GPUs."""

from collections.abc import Sequence

import numpy as np

from deg.compiler import evaluate
from deg.compiler.dtypes import DTYPES
from deg.compiler.errors import BackendError
from deg.compiler.ir.program import VECTOR_BYTES
from deg.compiler.target import Target
from deg.runtime.device import Array, Device
from deg.runtime.interrupts import held
from deg.runtime.jobs import Job, Runner
from deg.runtime.layout import Layout


class ReferenceDevice(Device):
    name = "reference"
    description = f"NumPy {np.__version__}"
    target = Target("numpy", "reference", f64=True)
    software = True

    def synchronize(self) -> None:
        """Every call has finished by the time it returns."""

    def allocate(self, size: int) -> tuple[np.ndarray, int]:
        try:
            memory = np.empty(max(size, VECTOR_BYTES), np.uint8)
        except (MemoryError, ValueError):
            raise BackendError(f"reference: out of memory for an array of {size:,} bytes") from None
        return memory, memory.ctypes.data

    def clear(self, memory: np.ndarray) -> None:
        memory.fill(0)

    def overwrite(self, array: Array, data: np.ndarray) -> None:
        _view(array, array.layout)[...] = data

    def download(self, array: Array) -> np.ndarray:
        return _view(array, array.layout).copy()

    def copier(self, source: Layout, target: Layout) -> Runner:
        return lambda arrays: np.copyto(_view(arrays[1], target), _view(arrays[0], source))

    def prepare(self, job: Job) -> Runner:
        def run(arrays: Sequence[Array]) -> None:
            views = {name: _view(one, layout) for one, (name, layout) in zip(arrays, job.layouts.items(), strict=True)}
            try:
                # An evaluation may take minutes, so it works on copies, which Ctrl-C can throw away.
                drafts = {name: view.copy() for name, view in views.items() if job.program.tensors[name].role != "in"}
                evaluate.run(job.program, views | drafts, job.values)
            except MemoryError:
                raise BackendError(f"{job.program.name}: the reference backend ran out of memory") from None
            with held:
                for name, draft in drafts.items():
                    views[name][...] = draft

        return run


def _view(array: Array, layout: Layout) -> np.ndarray:
    strides = [stride * layout.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, DTYPES[layout.dtype].numpy, array.memory, array.offset, strides)
