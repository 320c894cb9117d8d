"""Checks a case of a kernel on one backend: against the reference, and for batch invariance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from deg.compiler.dtypes import DTYPES, FP8
from deg.compiler.errors import ArgumentError, BackendError, Error, UnsupportedError
from deg.compiler.front.cases import scalar_values, variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.front.spec import Case, Spec
from deg.compiler.invariance import doubts
from deg.compiler.ir import host
from deg.compiler.ir.expr import size, static, walk
from deg.compiler.ir.program import Program, loops_in, stores_in
from deg.runtime import discovery
from deg.runtime.device import Device
from deg.samples import Arguments, arguments_for, poison, with_rows

TOLERANCES = {"f32": 2e-5, "f16": 2e-3, "bf16": 1.6e-2, "e4m3": 2e-3, "e5m2": 2e-3}
"""The most that ‖got − want‖ / ‖want‖ may be. Matrix units sum fp8 in about as many bits as an f16 has."""

Outputs = dict[str, np.ndarray]

_GUARD = 64  # elements on each side of an output, which no kernel may touch
_FLIPPED = 0.02  # the share of an fp8 result that may have been so near a tie as to round the other way
_HUGE = 1e30  # from here up, a step on the way to a result may overflow f32
_GROWN_BATCHES = (5, 4, 2)  # the first that the kernel takes


class Mismatch(Error):
    """A result is wrong. The message says where and by how much."""


@dataclass(frozen=True)
class Verdict:
    status: str
    """pass, fail or unsupported."""
    detail: str = ""
    error: float = 0
    """The largest relative error of an output."""
    invariant: bool = False
    """Whether rows were run alone too, and gave the same bits."""
    device_failed: bool = False
    """Whether the backend raised an error, after which its device may be unusable."""


def tolerances_for(program: Program, case: Case) -> dict[str, float]:
    """For each written tensor: the case's own, 0 for copies and integers, else that of the narrowest type in use."""
    stores = list(stores_in(program.body))
    types = {node.dtype for node in walk(store.value for store in stores)}
    loosest = max(TOLERANCES.get(dtype, 0) for dtype in {"f32", *types})
    computed = {store.tensor for store in stores if store.value.op != "load" or not store.value.attr.is_argument}
    usual = {
        name: loosest if tensor in computed and tensor.dtype in TOLERANCES else 0
        for name, tensor in program.tensors.items()
        if tensor.role != "in"
    }
    return usual if case.tolerance is None else dict.fromkeys(usual, case.tolerance)


def compare(got: np.ndarray, want: np.ndarray, tolerance: float, name: str = "result") -> float:
    """Returns the relative error, or raises Mismatch. NaN always fails, and infinities must be the same."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise Mismatch(f"`{name}` is {got.dtype}{list(got.shape)}, and should be {want.dtype}{list(want.shape)}")
    if tolerance and got.dtype in [DTYPES[name].numpy for name in FP8]:
        got = _with_ties_settled(got, want)
    got, want = got.astype(np.float64), want.astype(np.float64)

    def mismatch(what: str, badness: np.ndarray) -> Mismatch:
        at = tuple(int(one) for one in np.unravel_index(np.argmax(badness), badness.shape))
        return Mismatch(f"`{name}` {what}: at {list(at)} it is {got[at]:.8g}, and should be {want[at]:.8g}")

    if np.isnan(want).any():
        raise Mismatch(f"the reference gives NaN in `{name}`: name values in the case for which the kernel is defined")
    if (nans := np.isnan(got)).any():
        raise mismatch(f"has NaN or is not written in {nans.sum()} of {got.size} places", nans)
    finite = np.isfinite(got) & np.isfinite(want)
    if (unequal := ~finite & (got != want)).any():
        raise mismatch("differs in an infinity", unequal)
    difference = np.subtract(got, want, out=np.zeros(got.shape), where=finite)
    distance, length = (math.sqrt(np.square(part).sum()) for part in (difference, want[finite]))
    error = distance and (distance / length if length else math.inf)
    if error > tolerance:
        limit = f"over the tolerance of {tolerance:.1e}" if tolerance else "and must be exact"
        raise mismatch(f"is off by {error:.1e}, {limit}", np.abs(difference))
    return error


def _with_ties_settled(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """One step of fp8 would swamp any tolerance, so a few results may be the reference's neighbour."""
    flipped = (np.abs(got.view(np.uint8).astype(int) - want.view(np.uint8)) == 1) & np.isfinite(got)
    return np.where(flipped, want, got) if flipped.sum() <= math.ceil(_FLIPPED * got.size) else got


def comparable(got: np.ndarray, want: np.ndarray, wild: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Both, with 0 in the places where backends may differ: where the reference gives NaN, or arithmetic overflows.

    That leaves some places to compare, unless the inputs are `wild` and the case is tried on tame ones too.
    """
    if got.shape != want.shape:
        return got, want
    wide_got, wide_want = got.astype(np.float64), want.astype(np.float64)
    undefined, huge = np.isnan(wide_want), np.abs(wide_want) > _HUGE
    # One infinity alone is a value that the spec chose, such as the -inf of an empty range, and must be exact.
    extremes = np.unique(wide_want[undefined | huge])
    if wild or (len(extremes) > 1 and not np.isfinite(extremes).all()):
        undefined |= huge & ~(np.where(wide_want < 0, -wide_got, wide_got) <= _HUGE)  # NaN passes too
    return (got, want) if undefined.all() and not wild else _blanked(undefined, got, want)


def run(kernel: Callable[..., Any], spec: Spec, arguments: Arguments, backend: str | Device) -> Outputs:
    """Calls a kernel on copies of these arguments. Returns the tensors that it writes, after checking their guards."""
    device = backend if isinstance(backend, Device) else discovery.device(backend)
    placed, guarded = dict(arguments), {}
    for name, value in arguments.items():
        if spec.parameters[name].is_written:
            guard = poison([_GUARD], value.dtype)
            guarded[name] = device.array(np.concatenate([guard, value.ravel(), guard]))
            placed[name] = guarded[name][_GUARD : _GUARD + value.size].reshape(value.shape)
        elif spec.parameters[name].is_tensor:
            placed[name] = device.array(value)
    kernel(**placed)
    outputs = {}
    for name, whole in guarded.items():
        before, inside, after = np.split(whole.numpy(), [_GUARD, -_GUARD])
        if not before.tobytes() == after.tobytes() == poison([_GUARD], inside.dtype).tobytes():
            raise Mismatch(f"memory next to `{name}` was overwritten")
        outputs[name] = inside.reshape(arguments[name].shape)
    return outputs


def batch_row(spec: Spec, arguments: Arguments, row: int) -> Arguments:
    """The same tensors with the batch cut down to one row. An axis of `B + 1` keeps two entries, and so on."""
    alone = dict(arguments)
    for name, value in arguments.items():
        for axis, extent in enumerate(spec.parameters[name].shape):
            if spec.batch and (extra := static(extent - size(spec.batch))) is not None and extra >= 0:
                alone[name] = value = value[(slice(None),) * axis + (slice(row, row + 1 + extra),)]
    return alone


@dataclass(eq=False)
class Trial:
    """A case's arguments and the reference's results, to which any number of backends can be held."""

    kernel: Callable[..., Any]
    spec: Spec
    case: Case
    seed: int = 0
    tame: bool = False
    """Whether random bytes are kept from standing for floats that are not finite."""

    @cached_property
    def program(self) -> Program:
        return elaborate(self.spec, variant_of(self.spec, self.case))

    @cached_property
    def arguments(self) -> Arguments:
        return arguments_for(self.spec, self.case, self.seed, self.program, self.tame)

    @cached_property
    def expected(self) -> Outputs:
        return run(self.kernel, self.spec, self.arguments, "reference")

    @cached_property
    def rows(self) -> list[int]:
        """Those of `_rows_to_try` whose results alone are whole slices of the batch's."""
        return [] if self._rows_share_outputs else self._rows_to_try

    @cached_property
    def _rows_to_try(self) -> list[int]:
        """The rows to try alone: those that mean the same alone, as the reference shows."""
        count = self.case.sizes[self.spec.batch] if self.spec.batch else 0
        return [row for row in sorted({count // 3, count - 1}) if count > 1 and self._stands_alone(row)]

    @cached_property
    def tamed(self) -> "Trial | None":
        """The same with tame bytes, if random ones may be what makes some results infinite or NaN."""
        if self.tame or not (spoilt := _count_not_finite(self.expected)):
            return None
        tamed = replace(self, tame=True)
        return tamed if _count_not_finite(tamed.expected) < spoilt else None

    @cached_property
    def grown(self) -> "Trial | None":
        """For a case with fewer than two rows: one with more, whose first row means the same alone."""
        if not self.spec.batch or self.case.sizes[self.spec.batch] > 1:
            return None
        for count in _GROWN_BATCHES:
            values = scalar_values(self.spec, self.case.sizes | self.case.scalars | {self.spec.batch: count})
            if all(host.evaluate(extent, values) >= 0 for one in self.program.tensors.values() for extent in one.shape):
                grown = replace(self, case=with_rows(self.spec, self.case, count), tame=bool(self.tamed))
                if grown._stands_alone(0):
                    return grown
        return None

    def check(self, backend: str | Device) -> Verdict:
        try:
            error, invariant = self._check(backend)
        except UnsupportedError as refusal:
            return Verdict("unsupported", str(refusal))
        except Error as failure:
            return Verdict("fail", str(failure), device_failed=isinstance(failure, BackendError))
        return Verdict("pass", error=error, invariant=invariant)

    def _check(self, backend: str | Device) -> tuple[float, bool]:
        got = run(self.kernel, self.spec, self.arguments, backend)
        error = self.error_of(got)
        self._ensure_written(got, backend)
        if self.tamed:  # huge values drown the rest in an error's norm, and NaN hides it
            tamed_error, invariant = self.tamed._check(backend)
            return max(error, tamed_error), invariant
        for row in self._rows_to_try:
            self.ensure_invariant(got, row, backend)
        if grown := self.grown:
            batched = run(self.kernel, self.spec, grown.arguments, backend)
            for row in [0, *grown._rows_to_try[-1:]]:
                grown.ensure_invariant(batched, row, backend)
        return error, bool(self._rows_to_try or grown)

    def error_of(self, got: Outputs) -> float:
        """The largest relative error, or Mismatch if one is over its tolerance."""
        tolerances = tolerances_for(self.program, self.case)
        pairs = {name: comparable(got[name], want, bool(self.tamed)) for name, want in self.expected.items()}
        return max((compare(*pair, tolerances[name], name) for name, pair in pairs.items()), default=0)

    def ensure_invariant(self, batched: Outputs, row: int, backend: str | Device) -> None:
        for name, (alone, among) in self._alone_and_among(batched, row, backend).items():
            if alone.tobytes() != among.tobytes():
                raise Mismatch(f"`{name}` is not invariant: row {row} has other bits alone than in the batch")

    def _ensure_written(self, got: Outputs, backend: str | Device) -> None:
        """A NaN that may be a result may also be the poison. It is if it goes away when the poison is a number."""
        nans = {name: _is_nan(one) for name, one in got.items() if self.spec.parameters[name].kind == "out"}
        if numbers := {name: np.ones_like(got[name]) for name in nans if nans[name].any()}:
            again = run(self.kernel, self.spec, self.arguments | numbers, backend)
            for name in numbers:
                if (missed := nans[name] & ~_is_nan(again[name])).any():
                    raise Mismatch(f"`{name}` is not written in {missed.sum()} of {missed.size} places")

    def _alone_and_among(
        self, batched: Outputs, row: int, backend: str | Device
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        alone = run(self.kernel, self.spec, batch_row(self.spec, self.arguments, row), backend)
        among = batch_row(self.spec, batched, row)
        names = [
            name for name in batched if size(self.spec.batch or "") in host.inputs(self.spec.parameters[name].shape)
        ]
        pairs = {name: _without_shared_nans(alone[name], among[name]) for name in names}
        for name in (name for name in batched if name not in names and self._rows_share_outputs):
            # The row's own part is what it changes when it is alone.
            before = self.arguments[name] if self.spec.parameters[name].kind == "inout" else 0
            pairs[name] = _without_shared_nans(*_blanked(alone[name] == before, alone[name], batched[name]))
        return pairs

    @cached_property
    def _rows_share_outputs(self) -> bool:
        """Whether rows have places of their own in tensors that have no axis for them, such as a pool."""
        placed = self.spec.distinct or any(loop.offsets_row for loop in loops_in(self.program.body))
        return bool(placed) and not doubts(self.program)

    def _stands_alone(self, row: int) -> bool:
        """A row does not if it uses its own number or its neighbours, or if a batch of one breaks an assert."""
        try:
            pairs = self._alone_and_among(self.expected, row, "reference")
            for alone, among in pairs.values():
                compare(alone, among, 1e-9)
        except (ArgumentError, Mismatch):
            return False
        return bool(pairs)


def _is_nan(values: np.ndarray) -> np.ndarray:
    return np.isnan(values.astype(np.float64))


def _count_not_finite(outputs: Outputs) -> int:
    return sum(int((~np.isfinite(one.astype(np.float64))).sum()) for one in outputs.values())


def _blanked(places: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(places, np.zeros_like(a), a), np.where(places, np.zeros_like(b), b)


def _without_shared_nans(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the NaNs comes out is not promised."""
    return _blanked(_is_nan(a) & _is_nan(b), a, b) if a.shape == b.shape else (a, b)
