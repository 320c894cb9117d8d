"""Loading a spec and running it on the reference take work in step with its length. Work is counted in calls."""

import re

import numpy as np
import pytest
from calls import assert_close, call, ints, normal
from support import SPECS, calls_in, load_text, parse_text

SQUARE = "@kernel\ndef f(x: f32[N, N], *, y: out(f32[N, N])):\n d0[i, j] = x[i, j]\n"


def repeated(pattern, count):
    return "".join(pattern.format(r=r, s=r + 1) for r in range(count))


def chain(pattern):
    """Each definition is made from the one before."""
    return lambda count: f"{SQUARE}{repeated(pattern, count)} y[i, j] = d{count}[i, j]"


SINKHORN = """\
 q{r}[i, j] = abs(d{r}[i, j]) / sum(abs(d{r}[i, c]) for c in N)
 d{s}[i, j] = q{r}[i, j] / sum(q{r}[c, j] for c in N)
"""
RESIDUAL = " d{s}[i, j] = d{r}[i, j] + tanh(sum(d{r}[i, k] * x[j, k] for k in N)) / 16\n"
ATTENTION = """\
 d{s}[i, j] = d{r}[i, j] + attend({{sum(d{r}[i, c] * d{r}[n, c] for c in N): tanh(d{r}[n, j]) for n in range(i + 1)}})
"""
SHAPES = {
    "sinkhorn": chain(SINKHORN),
    "residual layers": chain(RESIDUAL),
    "attention layers": chain(ATTENTION),
    "transposes": chain(" d{s}[i, j] = tanh(d{r}[j, i]) * d{r}[i, j]\n"),
    "helpers": lambda count: (
        "def h0(a):\n return tanh(a)\n"
        + repeated("def h{s}(a):\n return tanh(h{r}(a)) * h{r}(a)\n", count)
        + f"{SQUARE} y[i, j] = h{count}(x[i, j])"
    ),
    "helpers of rows": lambda count: (
        "def h0(t, i):\n return t[i, 0]\ndef first(row, i):\n return row[0]\n"
        + repeated(
            "def h{s}(t, i):\n return max(tanh(h{r}(t, i)) + first(t[i, :], i) for k in 2) * h{r}(t, i)\n", count
        )
        + f"{SQUARE} y[i, j] = h{count}(x, i)"
    ),
    "conditions": lambda count: (
        f"{SQUARE} ok0[i] = x[i, 0] > 0\n"
        + repeated(" ok{s}[i] = (ok{r}[i] and x[i, 1] != {r}) and (ok{r}[i] and x[i, 2] != {r})\n", count)
        + f" if ok{count}[i]:\n  y[i, j] = 1\n else:\n  y[i, j] = 0"
    ),
    "a search": lambda count: (
        f"{SQUARE} at0[i] = 0\n"
        + repeated(" at{s}[i] = min(at{r}[i] + 1, N) if x[i, at{r}[i]] < {r} else at{r}[i]\n", count)
        + f" y[i, j] = sum(x[k, j] for k in range(at{count}[i]))"
    ),
    "nested ranges": lambda count: f"{SQUARE} y[i, j] = " + "sum(1 for k in " * count + "N" + ")" * count,
    "a store of each layer": lambda count: SQUARE + repeated(RESIDUAL + " y[i, j] = d{s}[i, j]\n", count),
    "states": lambda count: (
        SQUARE
        + repeated(" s{r}: state(f32[N, N])\n d{s}[i, j] = tanh(d{r}[i, j]) + s{r}[i, j]\n", count)
        + f" y[i, j] = d{count}[i, j]"
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_loading_and_the_reference_grow_linearly(shape):
    def work(count):
        return calls_in(lambda: call(load_text(SHAPES[shape](count)).f, "reference", normal(3, 3)))

    work(2)  # imports, and starts the device
    # The first few layers are cheaper, since each is read under fewer names of indices.
    first, second, third = map(work, (8, 16, 32))
    assert third - second < 2.2 * (second - first)


def test_ten_times_the_largest_kernel_of_the_library():
    blocks = (SPECS / "attention.deg").read_text("utf-8").split("\n\n\n")
    head, body = max(blocks, key=len).rsplit('"""\n', 1)

    def work(count):
        """Each copy of the body has a block and a scale of its own."""
        copy = "    if window == {r}:\n" + "".join(
            f"    {line}\n" for line in body.splitlines() if "assert" not in line
        )
        copies = [copy.replace("{r}", str(r)).replace("scale *", f"(scale + {r}) *") for r in range(count)]
        zeros = "".join(f"    {place} = 0\n" for place in re.findall(r"\b(?:o|lse)\[[^]]*]", body))
        return calls_in(lambda: parse_text(f'{head}"""\n{zeros}{"".join(copies)}'))

    assert work(1) * 2 < work(10) < work(1) * 10


def test_unrolled_sinkhorn_rounds():
    x = normal(4, 4)
    want = np.abs(x.astype(float))
    for _ in range(16):
        want /= want.sum(1, keepdims=True)
        want /= want.sum(0)
    assert_close(call(load_text(chain(SINKHORN)(16)).f, "reference", x), want)


@pytest.mark.parametrize("width", [8, 104], ids=["whole", "in blocks"])
def test_a_stack_of_residual_layers(width):
    x = normal(width, width) / 8
    want = x.astype(float)
    for _ in range(22):
        want = want + np.tanh(want @ x.T) / 16
    assert_close(call(load_text(chain(RESIDUAL)(22)).f, "reference", x), want)


def test_an_index_that_shadows_one_of_the_same_range():
    """`j` counts from a start that follows the outer `k`, and `window` then sums over a `k` of its own."""
    kernel = load_text("""
        @kernel
        def f(x: i32[N], *, y: out(i32[3])):
            window[j] = sum(x[j + k] * (k + 1) for k in 3)
            y[k] = sum(window[j] for j in range(10 * k, 10 * k + 2))
    """).f
    want = [sum((j + k) * (k + 1) for j in (start, start + 1) for k in range(3)) for start in (0, 10, 20)]
    assert call(kernel, "reference", ints(*range(30))).tolist() == want
