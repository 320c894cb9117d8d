"""Kernels that nobody tuned for keep their bits as their tiles change with the batch."""

import invariance
import pytest
import random_kernels
from support import seeds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", seeds(8))
@pytest.mark.parametrize(
    ("kind", "counts"),
    [
        ("product", (1, 17, 33, 65, 129, 300, 700, 2100)),
        ("attention", (1, 3, 9, 17, 40, 130, 1100)),
        ("recurrence", (1, 8, 140)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_in_any_batch(kind, counts, seed, load, compiled_backend):
    text, case = getattr(random_kernels, kind)(seed, counts[-1])
    print(text, {name: value for name, value in case.items() if name != "pos"})
    invariance.check_batches(load(text).random, compiled_backend, counts[:-1], **case)
