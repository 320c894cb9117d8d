"""Serves many prompts at once. They join and leave a running batch, and none changes a bit of another's answer."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from layers import Batch, own
from network import PAGE, Memory, Network, Room, pages_for

from deg import ops

BURST = 16
"""The most decode steps that the device takes before the host looks at their tokens."""
PADDING = -(2**20)
"""A position that stays negative through a burst."""


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        ranges = {"seed": (-(2**31), 2**31 - 1), "temperature": (0, 1e30), "top_k": (0, 2**31 - 1)}
        for name, (low, high) in (ranges | {"top_p": (0, 1), "min_p": (0, 1)}).items():
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} should be from {low} to {high}, but is {getattr(self, name)}")

    @property
    def filters(self) -> bool:
        return (self.top_k, self.top_p, self.min_p) != (0, 1, 0)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    most: int
    """Tokens to draw. With none, it only reads a prompt for its forks."""
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[int, ...] = ()
    parent: "Request | None" = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Of each token, under the model itself: before the temperature and the filters."""
    done: bool = False
    row: int = -1
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def length(self) -> int:
        """The tokens that it may come to cache."""
        return len(self.prompt) + max(self.most - 1, 0)

    def unread(self, most: int) -> list[int]:
        return self.tokens[-1:] or self.prompt[self.cached : self.cached + most]


def shared_length(prompt: Sequence[int]) -> int:
    """Forks share whole pages, so none is ever copied. Each reads the rest, and gets the same bits from it."""
    return (len(prompt) - 1) // PAGE * PAGE


def room_for(rows: int, context: int, pages: int | None = None, chunk: int = 512) -> Room:
    """A server has one more row, for the prompt that forks are waiting for."""
    if min(rows, context, chunk, 1 if pages is None else pages) < 1:
        raise ValueError("a server's rows, context, pages and chunk should each be at least 1")
    return Room(rows + 1, context, pages or rows * pages_for(context), max(min(chunk, rows * context), rows + 1))


class Step:
    """One recording: the model, the sampler, and what makes its draws the input of the next replay."""

    def __init__(self, server: "Server", tokens: int, sequences: int, filters: bool) -> None:
        network, memory, device = server.network, server.memory, server.network.device
        self.plan = device.zeros((9, tokens // 4 * 4 + 4), "i32")  # with room for `start`, in rows of whole vectors
        self.knobs = device.zeros((3, self.plan.shape[1]), "f32")
        self.ring = device.zeros((sequences, BURST, 2), "i32")
        token, pos, seq = (self.plan[row, :tokens] for row in (0, 1, 3))
        drawn, slot, last, seed, top_k = (self.plan[row, :sequences] for row in (2, 4, 6, 7, 8))
        temperature, top_p, min_p = (self.knobs[row, :sequences] for row in range(3))
        with device.record() as self.graph:
            x = network.forward(memory, Batch(token, seq, pos, slot, self.plan[5, : sequences + 1]))
            logits = network.logits(ops.embedding(x, last), server.logits[:sequences])
            chosen = ops.sample(logits, temperature, seed, drawn, *([top_k, top_p, min_p] if filters else []))
            own.carry(self.plan[:3, :sequences], chosen, own.logprobs(logits, chosen), self.ring)

    def run(self, work: dict[Request, list[int]], repeats: int) -> np.ndarray:
        """Gives the ring of each sequence's draws."""
        plan, knobs, end = np.zeros(self.plan.shape, np.int32), np.zeros(self.knobs.shape, np.float32), 0
        token, pos, drawn, seq, slot, start, last, seed, top_k = plan
        pos[:], seq[:], slot[:] = PADDING, -1, -1
        for b, (request, tokens) in enumerate(work.items()):
            span, sampling = slice(end, end := end + len(tokens)), request.sampling
            token[span], seq[span], pos[span] = tokens, request.row, range(request.cached, request.cached + len(tokens))
            drawn[b], slot[b], start[b + 1 :], last[b] = len(request.tokens), request.row, end, end - 1
            seed[b], top_k[b] = sampling.seed, sampling.top_k
            knobs[:, b] = sampling.temperature, sampling.top_p, sampling.min_p
        self.plan.write(plan)
        self.knobs.write(knobs)
        for _ in range(repeats):
            self.graph.replay()
        return self.ring.numpy()


class Server:
    """Runs up to `rows` sequences of up to `context` tokens, in `pages` pages, with up to `chunk` tokens a step."""

    def __init__(self, network: Network, rows: int, context: int, pages: int | None = None, chunk: int = 512) -> None:
        self.network, self.room = network, room_for(rows, min(context, network.config.positions), pages, chunk)
        self.memory = Memory(network, self.room)
        self.logits = network.device.zeros((self.room.rows, network.config.vocabulary))
        """Those of the last step, with a row for each of its sequences."""
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free_rows, self.free_pages = list(range(rows)), list(range(self.room.pages))
        self.preparing = 0.0
        """The seconds spent on compiling and recording steps."""
        self._users = Counter[int]()
        self._steps: dict[tuple[int, int, bool], Step] = {}

    def submit(
        self, prompt: Sequence[int], most: int, *samplings: Sampling, stop: Sequence[int] | None = None
    ) -> list[Request]:
        """Queues an answer of at most `most` tokens for each sampling. They share the prompt's pages."""
        self.network.config.check_prompt(prompt, most)
        limit = min(self.room.context, self.room.pages * PAGE)
        if most < 1 or len(prompt) - 1 + most > limit:
            raise ValueError(f"an answer should have from 1 to {limit + 1 - len(prompt)} tokens here, not {most}")
        prompt, stops = list(prompt), self.network.config.stop_tokens if stop is None else tuple(stop)
        parent = Request(prompt[: shared_length(prompt)], 0) if len(samplings) > 1 and shared_length(prompt) else None
        forks = [Request(prompt, most, sampling, stops, parent) for sampling in samplings or [Sampling()]]
        self.waiting += [parent, *forks] if parent else forks
        return forks

    def cancel(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        self._release(request)

    def step(self, burst: int = BURST) -> list[Request]:
        """Advances every running request, and gives those that drew tokens. Prompts get the room that decodes leave."""
        self._admit()
        work, budget = {}, self.room.chunk
        for request in sorted(self.running, key=lambda one: not one.tokens):
            if tokens := request.unread(budget):
                work[request], budget = tokens, budget - len(tokens)
        if not work:
            return []
        decoding = all(request.tokens for request in work)
        repeats = max(min(burst, BURST, *(one.most - len(one.tokens) for one in work)), 1) if decoding else 1
        sizes = _bucket(self.room.chunk - budget, self.room.chunk), _bucket(len(work), self.room.rows)
        key = (*sizes, any(request.sampling.filters for request in work))
        if key not in self._steps:
            began = time.perf_counter()
            self._steps[key] = Step(self, *key)
            self.preparing += time.perf_counter() - began
        ring = self._steps[key].run(work, repeats)
        rings = zip(ring[..., 0].tolist(), ring[..., 1].view(np.float32).tolist(), strict=True)
        for (request, tokens), (drawn, logprobs) in zip(work.items(), rings, strict=False):
            request.cached += len(tokens) * repeats
            for _ in range(repeats if request.most and request.cached >= len(request.prompt) else 0):
                request.logprobs.append(logprobs[len(request.tokens) % BURST])
                request.tokens.append(drawn[len(request.tokens) % BURST])
                if len(request.tokens) == request.most or request.tokens[-1] in request.stop:
                    self._release(request)
                    break
        return [request for request in work if request.tokens]

    def __iter__(self) -> Iterator[list[Request]]:
        """Steps until all is answered. More may be submitted meanwhile."""
        while self.waiting or self.running:
            yield self.step()

    def _admit(self) -> None:
        """In order of arrival. A request takes all the pages that it may need, so none is ever evicted."""
        while True:
            request = self.waiting[0] if self.waiting else None
            parent = request and request.parent
            for reader in [one for one in self.running if not one.most and one is not parent]:
                self._release(reader)  # All its forks have begun.
            if not request or (parent and parent.cached < len(parent.prompt)):
                return
            shared = parent.pages if parent else []
            needed = pages_for(request.length) - len(shared)
            if needed > len(self.free_pages) or not self.free_rows:
                return
            request.row = self.free_rows.pop() if request.most else self.room.rows - 1
            request.pages, request.cached = shared + [self.free_pages.pop() for _ in range(needed)], len(shared) * PAGE
            self._users.update(request.pages)
            self.running.append(self.waiting.popleft())
            self.memory.begin(request.row, request.pages, parent.row if parent else None)

    def _release(self, request: Request) -> None:
        request.done = True
        if request in self.running:
            self.running.remove(request)
            self._users.subtract(request.pages)
            self.free_pages += [page for page in request.pages if not self._users[page]]
            self.free_rows += [request.row] if request.most else []


def _bucket(count: int, most: int) -> int:
    """Steps are padded to a few sizes, so that a few recordings serve: powers of two, and from 48 those halfway."""
    power = 1 << (count - 1).bit_length()
    return min(power * 3 // 4 if 32 < count <= power * 3 // 4 else power, most)
