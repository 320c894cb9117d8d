"""Tests the promise on a real model: one sequence must have the same bits in every module, however it is run."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deg.compiler.errors import ArgumentError
from deg.integrations.patching.survey import cache_in, inputs_for, keywords_of

_LENGTH, _ROWS, _PADDING, _STEPS = 13, 7, 6, 3


@dataclass(frozen=True)
class Verdict:
    """True if every run had the bits of the sequence alone."""

    passed: tuple[str, ...]
    failed: str | None = None
    """The run that differed."""
    module: str | None = None
    """The name of the first module that differed in it. The model itself is ""."""
    difference: float = 0.0

    def __bool__(self) -> bool:
        return self.failed is None

    def __repr__(self) -> str:
        if self:
            return f"the same bits alone and {', '.join(self.passed)}"
        where = f"`{self.module}`" if self.module else "the model's own code"
        return f"{where} is the first to differ, by {self.difference:.3g}, between a sequence alone and {self.failed}"


@dataclass(frozen=True)
class _Place:
    """Where some of the sequence's tokens lie in a call's batch."""

    shape: tuple[int, int]
    row: int
    column: int
    tokens: range

    def of(self, value: Tensor) -> Tensor | None:
        """Their values, tokens first. None for a tensor that is not laid out by token."""
        rows, length = self.shape
        if value.ndim >= 2 and value.shape[1] == length and len(value) in (rows, 1) and value.ndim > 2:
            row = value[self.row if len(value) == rows else 0]
        elif value.ndim >= 2 and len(value) == rows * length:
            row = value[self.row * length : (self.row + 1) * length]
        elif value.ndim == 4 and (len(value), value.shape[2]) == self.shape:
            row = value[self.row].transpose(0, 1)
        else:
            return None
        return row[self.column : self.column + len(self.tokens)]


class _Watcher:
    """Keeps what goes into and out of each module for the sequence alone, and compares the later runs with it."""

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        self.names, self.place = names, _Place((0, 0), 0, 0, range(0))
        self.alone: dict[tuple[nn.Module, str, int], list[Tensor | None]] = {}
        self.calls: Counter[tuple[nn.Module, str]] = Counter()
        self.stack: list[nn.Module] = []
        self.is_first = True
        self.culprit: tuple[str, float] | None = None

    def run(self, model: nn.Module, place: _Place, **given: Any) -> Any:
        self.place, self.calls, self.stack = place, Counter(), []
        output = model(**given)
        self.is_first = False
        return output

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An input that differs is the work of the module that passes it."""
        if self.stack:
            self._see(module, "input", args[:1] or kwargs.get("hidden_states"), self.stack[-1])
        self.stack.append(module)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        self._see(module, "output", output, self.stack.pop())

    def _see(self, module: nn.Module, side: str, values: Any, author: nn.Module) -> None:
        self.calls[module, side] += 1
        key, span = (module, side, self.calls[module, side]), self.place.tokens
        parts = [self.place.of(one) for one in _floats(values)]
        if self.is_first:
            self.alone[key] = [None if one is None else one.clone() for one in parts]
        for got, whole in zip(parts, self.alone.get(key, ()), strict=False):
            want = None if whole is None else whole[span.start : span.stop]
            if self.culprit or got is None or want is None or got.shape != want.shape:
                continue
            if not ((got == want) | (got.isnan() & want.isnan())).all():
                self.culprit = self.names[author], float((got.double() - want.double()).abs().nan_to_num().max())


def _floats(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor) and values.is_floating_point():
        yield values.detach()
    elif isinstance(values, tuple | list | Mapping):
        for one in values.values() if isinstance(values, Mapping) else values:
            yield from _floats(one)


@torch.no_grad()
def compare(model: nn.Module, inner: PreTrainedModel, tokens: Tensor | None) -> Verdict:
    """`model` is `inner`, or holds it and takes its arguments."""
    if inner.main_input_name != "input_ids":
        raise ArgumentError(f"`check` runs a model on tokens, but this one takes `{inner.main_input_name}`")
    embedding = inner.get_input_embeddings()
    vocabulary, generator = inner.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    draw = partial(torch.randint, min(3, vocabulary - 1), min(vocabulary, 1000), generator=generator, device="cpu")
    sequence = draw((_LENGTH,)) if tokens is None else torch.as_tensor(tokens).cpu()
    if sequence.ndim != 1 or len(sequence) <= _STEPS or sequence.is_floating_point():
        raise ArgumentError(
            f"`tokens` should be one sequence of over {_STEPS} ids, but is {sequence.dtype} {list(sequence.shape)}"
        )
    place = next((one.device for one in embedding.parameters() if not one.is_meta), torch.device("cpu"))
    watcher = _Watcher({module: name for name, module in model.named_modules()})
    passed: list[str] = []
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(module.register_forward_pre_hook(watcher.before, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(watcher.after))
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name in _runs(partial(watcher.run, model), inner, sequence.to(place), lambda *shape: draw(shape).to(place)):
            if watcher.culprit:
                return Verdict(tuple(passed), name, *watcher.culprit)
            passed.append(name)
    return Verdict(tuple(passed))


def _runs(run: Callable[..., Any], model: Any, sequence: Tensor, draw: Callable[..., Tensor]) -> Iterator[str]:
    """Runs the sequence alone and then in each other way, and names that way once it has run."""
    length, names = len(sequence), keywords_of(model)
    whole, caching = range(length), {"use_cache": True} if "use_cache" in names else {}
    decodes = bool(cache_in(run(_Place((1, length), 0, 0, whole), **inputs_for(model, sequence[None]), **caching)))

    batch = draw(_ROWS, length)
    batch[3] = sequence
    run(_Place((_ROWS, length), 3, 0, whole), **inputs_for(model, batch))
    yield "in a batch"
    if model.config.is_encoder_decoder:
        return

    width = length + _PADDING
    for side, column in (("right", 0), ("left", _PADDING)):
        batch, mask = draw(2, width), sequence.new_ones((2, width))
        batch[1], mask[1] = getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0
        batch[1, column : column + length], mask[1, column : column + length] = sequence, 1
        run(_Place((2, width), 1, column, whole), input_ids=batch, attention_mask=mask)
        yield f"padded on the {side}"
    if not decodes:
        return

    row, first = torch.cat([draw(_PADDING), sequence])[None], length - _STEPS
    numbers = (torch.arange(width, device=row.device) >= _PADDING).int()[None]
    run(_Place((1, width), 0, _PADDING, whole), input_ids=row, seq_idx=numbers)
    yield "packed"

    output = run(_Place((1, first), 0, 0, range(first)), input_ids=sequence[None, :first], **caching)
    for at in range(first, length):
        given = {"input_ids": sequence[None, at : at + 1], "attention_mask": sequence.new_ones((1, at + 1))}
        if hasattr(model.base_model, "get_rope_index"):  # or it would count on from the last call of `generate`
            given["position_ids"] = sequence.new_full((1, 1), at)
        output = run(_Place((1, 1), 0, 0, range(at, at + 1)), **given, **cache_in(output), **caching)
    yield "decoded"
