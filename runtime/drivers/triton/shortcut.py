"""Writes the shortcut for an eager call: straight-line Python that checks its arguments, allocates and launches.

It checks and allocates with the two functions that `torch.compile`'s own generated code uses. They take a fifth and a
third of the time of the same work through a tensor's attributes and `torch.empty`.
"""

from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from deg.backends.listing import template
from deg.compiler.ir.program import VECTOR_BYTES
from deg.runtime import trace
from deg.runtime.device import Array
from deg.runtime.drivers.triton.launch import Launches
from deg.runtime.jobs import DECLINED, Example, Shortcut


def shortcut_for(example: Example, thread: Any) -> Shortcut | None:
    """`thread.recording` says whether calls are being recorded."""
    slots, addresses, runner, count = example.slots, example.addresses, example.runner, len(example.addresses)
    if not isinstance(runner, Launches) or Array in map(type, slots) or thread.recording is not None:
        return None
    tensors = tuple(n for n in range(count) if isinstance(slots[n], torch.Tensor))
    scalars = tuple(n for n in range(count) if n not in tensors)
    new = range(count, len(slots))
    scratch = range(len(slots), len(slots) + len(runner.offsets))
    near = {(a, b): low <= addresses[a] - addresses[b] <= high for a, b, low, high in example.neighbours}
    start, places = runner.starter()

    guards: Any = torch._C._dynamo.guards
    checked = [slots[n] for n in tensors]
    names: dict[str, Any] = {
        "DECLINED": DECLINED,
        "alike": guards.TensorGuards(*checked, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        "remainders": tuple(addresses[n] % VECTOR_BYTES for n in tensors),
        "is_grad_enabled": torch.is_grad_enabled,
        "listeners": trace.listeners,
        "thread": thread,
        "gpu": runner.gpu,
        "current_gpu": torch._C._cuda_getDevice if runner.stream_of else lambda: None,
        "stream_of": runner.stream_of or (lambda _: 0),
        "empty": getattr(guards, f"_empty_strided_{runner.place.type}"),
        "scratch_form": ((runner.scratch_bytes,), (1,), torch.uint8),
        "start": start,
        "failed": runner.failed,
    }
    for n in scalars:
        names |= {f"kind{n}": type(slots[n]), f"value{n}": slots[n] or str(slots[n])}
    for a, b, low, high in example.neighbours:
        names |= {f"low{a}_{b}": low, f"high{a}_{b}": high, f"distance{a}_{b}": addresses[a] - addresses[b]}
    names |= {f"form{n}": (tuple(slots[n].shape), slots[n].stride(), slots[n].dtype) for n in new}
    names |= {f"offset{n}": offset for n, offset in zip(scratch, runner.offsets, strict=True)}

    slot_of = (*example.operands, *scratch)
    code = _code(
        count=count,
        tensors=tensors,
        stored=tuple(n for n in tensors if addresses[n]),
        scalars=scalars,
        needs_grad=any(one.requires_grad for one in checked),
        apart=tuple(pair for pair in near if not near[pair]),
        fixed=tuple(pair for pair in near if near[pair]),
        new=new,
        scratch=scratch,
        addresses=tuple(slot_of[place] for place in places),
        results=example.results,
    )
    exec(code, names)
    return names.pop("shortcut")


@lru_cache(256)
def _code(**form: Any) -> CodeType:
    return compile(template("triton/shortcut.py.jinja").render(grain=VECTOR_BYTES, **form), "<deg shortcut>", "exec")
