"""Carries out calls. The first with some shapes, strides, types and scalars prepares what the later ones reuse."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from deg.compiler.errors import ArgumentError, BackendError
from deg.compiler.formats.packing import Packing
from deg.compiler.front.spec import Spec
from deg.compiler.ir.program import VECTOR_BYTES
from deg.runtime import binding, discovery, interrupts, placement, tensors, trace
from deg.runtime.binding import Call
from deg.runtime.device import Array, Device
from deg.runtime.jobs import DECLINED, Example, Job, Neighbours, Runner, SharedMemory
from deg.runtime.layout import dense
from deg.runtime.packed import Packed
from deg.runtime.placement import Sharing
from deg.runtime.shortcuts import Shortcuts

KEPT = 1024
"""Prepared calls a kernel."""

_SHORTCUT_EVERY = 64  # repeats that came the general way; a shortcut may be lost, or be for another thread or mode
_PLAIN = frozenset([int, float, bool, str, type(None)])
_compiling = threading.RLock()


@dataclass(frozen=True, slots=True)
class _Prepared:
    """A call with all but its addresses worked out. A slot is a place among the arguments, then the new tensors."""

    device: Device
    allocators: tuple[Callable[[], Any], ...]
    steps: tuple[tuple[Runner, tuple[int, ...]], ...]
    results: tuple[int, ...]
    note: trace.Note
    holds_interrupts: bool
    """Each step runs whole by itself. Several need a hold around them all, and shaders save a hold for each tensor."""
    repeats: Iterator[int] = field(default_factory=itertools.count)

    def run(self, slots: list[Any]) -> None:
        if self.holds_interrupts:
            with interrupts.held:
                self._run(slots)
        else:
            self._run(slots)

    def _run(self, slots: list[Any]) -> None:
        for allocate in self.allocators:
            slots.append(allocate())
        for runner, places in self.steps:
            self.device.run(runner, [slots[place] for place in places])
        if trace.listeners:
            trace.add(self.note)

    def returned(self, slots: list[Any]) -> Any:
        if len(self.results) == 1:
            return slots[self.results[0]]
        return tuple([slots[place] for place in self.results]) or None


class Dispatcher:
    def __init__(self, spec: Spec, packings: tuple[Packing | None, ...] = ()) -> None:
        self.spec, self.packings = spec, packings
        """For each argument in the order given, how it is packed. Such a dispatcher is given the stored rows."""
        self._for_packed: dict[tuple[Packing | None, ...], Dispatcher] = {}
        self.shortcuts = Shortcuts()
        self._warm: dict[tuple[Any, ...], tuple[Neighbours, dict[Any, _Prepared]]] = {}
        self.fingerprint = hashlib.sha256("\n".join([spec.name, *spec.source.lines]).encode()).hexdigest()
        """The same for two kernels, in any process, only if they compute the same."""
        if not packings:
            _alive.add(self)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], backend: str | Device | None) -> Any:
        result = self.shortcuts.call(args, kwargs, backend)
        return self.call_the_general_way(args, kwargs, backend) if result is DECLINED else result

    def call_the_general_way(self, args: Sequence[Any], kwargs: Mapping[str, Any], backend: str | Device | None) -> Any:
        slots = [*args, *kwargs.values()]
        if Packed in map(type, slots):
            return self._call_with_packed(slots, len(args), kwargs, backend)
        key, addresses = _describe(slots, kwargs, backend)
        if warm := self._warm.get(key):
            neighbours, choices = warm
            if prepared := choices.get(neighbours and _distances(neighbours, addresses)):
                prepared.run(slots)
                if next(prepared.repeats) % _SHORTCUT_EVERY == 0 and len(prepared.steps) == 1:
                    example = Example(slots, addresses, neighbours, *prepared.steps[0], prepared.results)
                    if shortcut := prepared.device.shortcut(example):
                        self.shortcuts.add(slots[: len(addresses)], kwargs, backend, shortcut)
                return prepared.returned(slots)
        try:
            return self._first_call(binding.by_name(self.spec, args, kwargs), backend, key, addresses)
        except ArgumentError as error:
            raise ArgumentError(f"{self.spec.name}: {error}") from None
        except MemoryError:
            raise BackendError(f"{self.spec.name}: the host ran out of memory for a copy of a tensor") from None

    def _call_with_packed(self, slots: list[Any], count: int, names: Mapping[str, Any], backend: Any) -> Any:
        packings = tuple([one.packing if type(one) is Packed else None for one in slots])
        inner = self._for_packed.get(packings) or self._for_packed.setdefault(packings, Dispatcher(self.spec, packings))
        stored = [one.data if type(one) is Packed else one for one in slots]
        return inner.call(stored[:count], dict(zip(names, stored[count:], strict=True)), backend)

    def _first_call(self, arguments: dict[str, Any], backend: Any, key: tuple[Any, ...], addresses: list[int]) -> Any:
        for name, value in arguments.items():
            tensors.check_readable(value, f"`{name}`")
        with _compiling:
            call = binding.bind(
                self.spec, arguments, {name: one for name, one in zip(arguments, self.packings, strict=False) if one}
            )
            sharing = placement.sharing_of(call)
            device = discovery.choose(call.given, backend)
            foreign = [name for name in sharing.layouts if not device.holds(call.given[name])]
            held = [tensor for tensor in call.given.values() if device.holds(tensor)]
            if device.recording is not None:
                _check_recordable(arguments, foreign, bool(held))
            job, staged, runner = _compile(call, sharing, device, foreign)
            indices = placement.host_indices(job.program, call.given)
            for index_name, reused in indices.items():
                placement.check_own_rows(call, job, index_name, reused)
            like = next((one for one in held if isinstance(one, Array)), held[0] if held else None)
            places = {name: place for place, name in enumerate(arguments)}
            prepared = _assemble(call, sharing, device, job, runner, staged.difference(foreign), places, like)
            if key and held and not foreign and not indices and not binding.distinct_on_host(self.spec, call.given):
                self._keep(key, _neighbours(call, device, places), addresses, prepared)
        slots = list(arguments.values())
        for name in foreign:
            slots[places[name]] = _bring(device, call, name)
        away = sorted(sharing.written.intersection(foreign))
        # If the call also writes on the device, it has half happened until the host's tensors are filled.
        with interrupts.held if 0 < len(away) < len(sharing.written) else contextlib.nullcontext():
            prepared.run(slots)
            contents = [slots[places[name]].numpy() for name in away]
            with interrupts.held:
                for name, values in zip(away, contents, strict=True):
                    tensors.fill(call.given[name], values)
                    slots[places[name]] = call.given[name]
        for name, place in zip(call.results, prepared.results, strict=True):
            if name in call.fresh and not held:
                slots[place] = _like_the_arguments(slots[place].numpy(), call)
        return prepared.returned(slots)

    def _keep(self, key: tuple[Any, ...], neighbours: Neighbours, addresses: list[int], prepared: _Prepared) -> None:
        choices = self._warm.setdefault(key, (neighbours, {}))[1]
        choices[_distances(neighbours, addresses)] = prepared
        for table, limit in ((self._warm, KEPT), (choices, 8)):
            if len(table) > limit:
                del table[next(iter(table))]


_alive: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def find_dispatcher(fingerprint: str) -> Dispatcher:
    """For a compiled graph, which can hold text but not a kernel."""
    return next(dispatcher for dispatcher in list(_alive) if dispatcher.fingerprint == fingerprint)


def _describe(slots: list[Any], names: Mapping[str, Any], backend: Any) -> tuple[tuple[Any, ...], list[int]]:
    """All that preparing a call depends on but for overlaps, or nothing if it cannot be told; and the addresses."""
    if not (backend is None or isinstance(backend, str | Device)):
        return (), []
    torch = sys.modules.get("torch")
    key: list[Any] = [discovery.peek(discovery.PEEKED) if backend is None else backend, tuple(names)]
    addresses = []
    for value in slots:
        kind, address = type(value), 0
        if kind in _PLAIN:
            key += (kind, value or str(value))  # as text, -0.0 differs from 0.0
        elif kind is Array:
            dtype, shape, strides, address = value.layout
            key += (value.device, dtype, shape, strides, address % value.device.alignment)
        elif torch and isinstance(value, torch.Tensor):
            try:
                address = value.data_ptr()
                key += (kind, value.is_neg(), value.device, value.dtype, value.shape, value.stride())
                key.append(address % VECTOR_BYTES if address else None)
            except (RuntimeError, ValueError):  # it has no storage
                return (), []
        else:
            return (), []
        addresses.append(address)
    return tuple(key), addresses


def _neighbours(call: Call, device: Device, places: Mapping[str, int]) -> Neighbours:
    reaches = {}
    for name, tensor in call.given.items():
        layout = tensor.layout if isinstance(tensor, Array) else tensors.layout_of(tensor)
        reaches[name] = [bound - layout.address for bound in layout.bounds]
    written = [name for name in reaches if call.spec.parameters[name].is_written]
    slack = device.neighbourhood
    return tuple(
        (places[name], places[other], low - reaches[name][1] - slack, high - reaches[name][0] + slack)
        for name in written
        for other, (low, high) in reaches.items()
        if other not in written or other < name
    )


def _distances(neighbours: Neighbours, addresses: list[int]) -> tuple[Any, ...]:
    return tuple(
        [(a, b, apart) for a, b, low, high in neighbours if low <= (apart := addresses[a] - addresses[b]) <= high]
    )


def _check_recordable(arguments: Mapping[str, Any], foreign: Sequence[str], any_held: bool) -> None:
    """Lists are frozen, as scalars are. A host array would look as if a replay saw its changes."""
    for name in foreign:
        if not any_held or not isinstance(arguments[name], list | tuple):
            raise ArgumentError(f"`{name}` should be on the device while recording, but is not; use `device.array`")


def _compile(call: Call, sharing: Sharing, device: Device, foreign: Sequence[str]) -> tuple[Job, set[str], Runner]:
    copied = set(sharing.endangered)
    while True:
        job, staged = placement.place(call, sharing, set(foreign), copied)
        try:
            return job, staged, device.prepare(job)
        except SharedMemory as clash:
            copied.add(clash.name)


def _assemble(
    call: Call, sharing: Sharing, device: Device, job: Job, runner: Runner, staged: set[str], places: Mapping[str, int],
    like: Any,
) -> _Prepared:  # fmt: skip
    allocators: list[Callable[[], Any]] = []
    own, used, before, after = dict(places), dict(places), [], []
    for name, (shape, dtype) in call.fresh.items():
        own[name] = used[name] = len(places) + len(allocators)
        allocators.append(device.allocator(shape, dtype, like))
    for name in sorted(staged):
        layout = sharing.layouts[name]
        twin = dense(layout.dtype, layout.shape)
        used[name] = len(places) + len(allocators)
        allocators.append(device.allocator(layout.shape, layout.dtype, like))
        if job.program.tensors[name].role != "out":
            before.append((device.copier(layout, twin), (own[name], used[name])))
        if name in sharing.written:
            after.append((device.copier(twin, layout), (used[name], own[name])))
    steps = (*before, (runner, tuple(used[name] for name in job.layouts)), *after)
    spans = {name: layout.span for name, layout in job.layouts.items()}
    note = trace.Note(call.spec.name, job.program.variant, job.values, spans)
    holds = len(steps) > 1 or (device.target.is_shader and bool(allocators))
    return _Prepared(device, tuple(allocators), steps, tuple(own[name] for name in call.results), note, holds)


def _bring(device: Device, call: Call, name: str) -> Array:
    tensor = call.given[name]
    if call.spec.parameters[name].kind == "out":
        return device.empty(tuple(tensor.shape), tensors.stored_type(tensor.dtype))
    return device.array(tensor)


def _like_the_arguments(result: Any, call: Call) -> Any:
    model = next(filter(tensors.is_torch, call.given.values()), None)
    return result if model is None else tensors.to_torch(result).to(model.device)
