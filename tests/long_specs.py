"""Specs of any length, in which each line uses the one before more than once."""


def _kernel(signature, first, line, last, count):
    lines = [part.format(r=r, s=r + 1, big=2 ** (r % 28)) for r in range(count) for part in line]
    return "\n    ".join([f"@kernel\ndef f({signature}):", *first, *lines, *(part.format(r=count) for part in last)])


_SEARCH = ["at{s}[m] = at{r}[m] + {big} if edges[min(at{r}[m] + {big}, N - 1)] <= x[m] else at{r}[m]"]
_MATRICES = "x: f32[N, N], w: f32[N, N], *, y: out(f32[N, N])"
_HALVES = "x: f16[N, N], w: f16[N, N], *, y: out(f32[N, N])"
_INTEGERS = "edges: i32[N], x: i32[M], *, y: out(i32[M])"

# The signature, the first lines, those that repeat, and the last. `r` numbers the value before, and `s` the next.
KINDS = {
    "search": (_INTEGERS, ["at0[m] = 0"], _SEARCH, ["y[m] = sum(edges[j] for j in range(at{r}[m]))"]),
    "search as a subscript": (_INTEGERS, ["at0[m] = 0"], _SEARCH, ["y[m] = edges[at{r}[m]]"]),
    "search as the start of attention": (
        "edges: i32[N], x: i32[M], q: f32[M, N], k: f32[N, N], *, y: out(f32[M, N])",
        ["at0[m] = 0"],
        _SEARCH,
        ["y[m, e] = attend({{sum(q[m, d] * k[n, d] for d in N): k[n, e] for n in range(at{r}[m], at{r}[m] + 9)}})"],
    ),
    "conditions": (
        _INTEGERS,
        ["ok0[m] = x[m] > 0"],
        ["ok{s}[m] = (ok{r}[m] and x[m] != {r}) and (ok{r}[m] and x[m] != 1000 + {r})"],
        ["y[m] = 0", "if ok{r}[m]:", "    y[m] = 1"],
    ),
    "sizes": (
        "x: f32[N], p: i32, *, y: out(f32[N])",
        ["c0 = p"],
        ["c{s} = max(c{r} // 2, c{r} % 7) + 1"],
        ["y[n] = sum(x[j] for j in range(c{r}))"],
    ),
    "operand": (
        _HALVES,
        ["h0[i, k] = x[i, k]"],
        ["h{s}[i, k] = max(h{r}[i, k], -h{r}[i, k]) if h{r}[i, k] > {r} else h{r}[i, k]"],
        ["y[i, j] = sum(h{r}[i, k] * w[j, k] for k in N)"],
    ),
    "arithmetic": (
        _MATRICES,
        ["h0[i, j] = x[i, j]"],
        ["h{s}[i, j] = h{r}[i, j] * h{r}[i, j] * 0.3 + (h{r}[i, j] - w[i, j])"],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "sinkhorn": (
        _MATRICES,
        ["p0[i, j] = exp(x[i, j])"],
        [
            "q{r}[i, j] = p{r}[i, j] / sum(p{r}[i, c] for c in N)",
            "p{s}[i, j] = q{r}[i, j] / sum(q{r}[c, j] for c in N)",
        ],
        ["y[i, j] = p{r}[i, j]"],
    ),
    "residual layers": (
        _MATRICES,
        ["h0[i, j] = x[i, j]"],
        ["h{s}[i, j] = h{r}[i, j] + tanh(sum(h{r}[i, k] * w[j, k] for k in N)) / 16"],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "norms": (
        _MATRICES,
        ["h0[i, j] = x[i, j]"],
        ["h{s}[i, j] = h{r}[i, j] * rsqrt(mean(h{r}[i, k] ** 2 for k in N) + 1) + w[i, j]"],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "layers of attention": (
        _MATRICES,
        ["h0[i, j] = x[i, j]"],
        [
            "score{r}[i, n] = sum(h{r}[i, d] * w[n, d] for d in N)",
            "h{s}[i, j] = h{r}[i, j] + attend({{score{r}[i, n]: h{r}[n, j] for n in range(i + 1)}})",
        ],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "ragged sums": (
        "x: f32[N, N], count: i32[N], *, y: out(f32[N, N])",
        ["h0[i, j] = x[i, j]"],
        ["h{s}[i, j] = h{r}[i, j] - mean(h{r}[i, k] for k in range(count[i]))"],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "ragged attention": (
        "x: f32[N, N], count: i32[N], *, y: out(f32[N, N])",
        ["h0[i, j] = x[i, j]"],
        ["h{s}[i, j] = attend({{sum(h{r}[i, d] * x[n, d] for d in N): h{r}[n, j] for n in range(min(count[i], N))}})"],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "plain layers": (
        _MATRICES,
        ["h0[i, j] = x[i, j]"],
        ["h{s}[i, j] = tanh(sum(h{r}[i, k] * w[j, k] for k in N))"],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "sums side by side": (
        _MATRICES,
        ["h0[i, j] = x[i, j]"],
        ["h{s}[i, j] = tanh(h{r}[i, j]) + h{r}[i, j] * sum(x[i, k] * w[j, k + {r}] for k in N)"],
        ["y[i, j] = h{r}[i, j]"],
    ),
    "steps": (
        _MATRICES,
        ["s: state(f32[N])", "for t in N:"],
        ["    s[j] = tanh(s[j]) * s[j] + x[t, j] * {s}"],
        ["    y[t, j] = s[j]"],
    ),
}


def text_of(kind, count):
    return _kernel(*KINDS[kind], count)
