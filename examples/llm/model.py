"""A language model on deg's kernels alone: it scores a text, and forks a prompt. `Server` runs many at once."""

from collections.abc import Sequence

import numpy as np
from layers import Batch, own
from network import PAGE, Memory, Network, Room, pages_for
from server import Sampling, Server, shared_length

SCORED_AT_ONCE = 128
"""Rows of logits."""


class Model(Network):
    def score(self, tokens: Sequence[int], chunk: int = 4096) -> np.ndarray:
        """The log-probability of each token but the first, with the bits that it got if it was drawn."""
        self.config.check_prompt(tokens[:1], len(tokens) - 1)
        if len(tokens) == 1:
            return np.zeros(0, np.float32)
        self.config.check_prompt(tokens[1:], 0)
        count, results = len(tokens) - 1, []
        memory = Memory(self, Room(1, count, pages_for(count), min(chunk, count)))
        memory.begin(0, list(range(pages_for(count))))
        for first in range(0, count, chunk):
            end = min(first + chunk, count)
            columns = (tokens[first:end], [0] * (end - first), range(first, end), [0], [0, end - first])
            x = self.forward(memory, Batch(*(self.device.array(list(column), "i32") for column in columns)))
            targets = self.device.array(list(tokens[first + 1 : end + 1]), "i32")
            for rows in (slice(row, row + SCORED_AT_ONCE) for row in range(0, len(x), SCORED_AT_ONCE)):
                results.append(own.logprobs(self.logits(x[rows]), targets[rows]))
        return np.concatenate([result.numpy() for result in results])

    def read(self, tokens: Sequence[int]) -> list[int]:
        """A prompt for `Forks`."""
        self.config.check_prompt(tokens, 0)
        return list(tokens)


class Forks:
    """Continuations of one prompt, one for each seed, in step with one another. They pass over stop tokens."""

    def __init__(self, model: Model, prompt: list[int], seeds: Sequence[int], temperature: float, steps: int) -> None:
        model.config.check_prompt(prompt, steps)
        self.steps_left, rows = steps, len(seeds)
        context, shared = len(prompt) + max(steps - 1, 0), shared_length(prompt) // PAGE
        pages = shared + rows * (pages_for(context) - shared)
        self._server = Server(model, rows, context, pages, chunk=max(512, rows * PAGE))
        samplings = [Sampling(seed, temperature) for seed in seeds]
        self._forks = self._server.submit(prompt, max(steps, 1), *samplings, stop=())
        self.logits = self._server.logits[:rows]

    def __iter__(self) -> "Forks":
        return self

    def __next__(self) -> list[int]:
        """The next token of each fork."""
        if not self.steps_left:
            raise StopIteration
        self.steps_left -= 1
        while not self._server.step(burst=1):
            pass
        return [fork.tokens[-1] for fork in self._forks]
