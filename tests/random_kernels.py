"""Seeded kernels of the kinds whose tiles follow the batch, as users might vary them.

Each gives its text and a case. The outputs are f32, since rounding to 16 bits hides most changes in a sum's order.
"""

import random

_TYPES = ("bf16", "bf16", "f16", "f32")


def epilogue(choices, value, others):
    """Steps that a driver would like to regroup, as it would not in every tile. Each keeps `value` well conditioned."""
    for _ in range(choices.randrange(1, 4)):
        a, b = (choices.choice([*others, *others, "0.3", "1.7"]) for _ in range(2))
        steps = (
            "{x} * ({a} * {b} * 0.3)", "{x} * {a} * {b}", "{x} + {a} + {b}", "{x} - {a} * {b}", "({x} + 0.7) * 1.3",
            "{x} * {a} + {x} * {b} + {x}", "{a} * {b} - {x}", "{x} / (2 + abs({a})) / 3", "({x} + {a}) - {a} + {b}",
            "{x} * exp({a} * 0.1) * exp({b} * 0.1)", "{x} * sigmoid({a} + {b}) * 1.1",
        )  # fmt: skip
        value = f"({choices.choice(steps).format(x=value, a=a, b=b)})"
    return value


def finished_product(seed, rows):
    """A small product with a long epilogue."""
    choices = random.Random(seed)
    text = f"""
        @kernel(batch=M{choices.choice(["", "", ", typical={M: 4}"])})
        def random(x: T[M, K], w: T[N, K], s: f32[N], t: f32[N], r: f32[M], z: f32[M, N], *, y: out(f32[M, N])):
            p[m, n] = sum(x[m, k] * w[n, k] for k in K)
            y[m, n] = {epilogue(choices, "p[m, n]", ["s[n]", "t[n]", "r[m]", "z[m, n]"])}
    """
    return text, dict(M=rows, N=choices.choice([24, 64]), K=choices.choice([12, 32, 72]), T=choices.choice(_TYPES[2:]))


def product(seed, rows):
    pick = random.Random(seed).choice
    dtype, depth = pick(_TYPES), pick([9, 16, 24, 40, 64, 100, 128, 200, 256, 384, 512, 1000, 1024, 2048])
    x, left = pick(
        [("T[M, K]", "x[m, k]")] * 5
        + [
            ("T[K, M]", "x[k, m]"),
            ("T[M, K + 3]", "x[m, k + 3]"),
            ("T[M, K]", "T(x[m, k] * g[k])"),
            ("T[M, K]", "max(x[m, k], 0)"),
            ("T[M, K]", "T(x[m, k] * rsqrt(mean(x[m, j] ** 2 for j in K)))"),
            ("f32[M, K]", "T(x[m, k])"),
            ("i8[M, K]", "x[m, k]"),
        ]
    )
    w, right = pick(
        [("T[N, K]", "w[n, k]")] * 4
        + [
            ("T[K, N]", "w[k, n]"),
            ("T[K, N]", "T(w[k, n] * b[n])"),
            ("T[N, K]", "w[N - 1 - n, k]"),
            ("f32[N, K]", "T(w[n, k])"),
            ("i8[N, K]", "w[n, k]"),
            ("i8[K, N]", "w[k, n]"),
            ("u4[N, K]", "T((w[n, k] - 8) * b[n])"),
        ]
    )
    result = pick(
        [
            "p[m, n]",
            "p[m, n] + b[n]",
            "r[m, n] + p[m, n]",
            "p[m, n] * b[n] + r[m, n]",
            "silu(p[m, n] + b[n]) - r[m, n]",
            "p[m, n] / (2 + abs(b[n])) + 0.3",
            "p[m, n] + other[m, n]",
            "tanh(other[m, n] + b[n]) * p[m, n]",
        ]
    )
    text = f"""
        @kernel(batch=M{pick(["", "", ", typical={M: 4}"])})
        def random(x: {x}, w: {w}, u: T[N, K], g: T[K], b: T[N], r: T[M, N], *, y: out(f32[M, N])):
            p[m, n] = sum({left} * {right} for k in K)
            other[m, n] = sum({left} * u[n, k] for k in K)
            y[m, n] = {result}
    """
    return text, dict(M=rows, N=pick([8, 24, 61, 200, 576, 1024, 2560]), K=depth + depth % 2 * ("u4" in w), T=dtype)


def attention(seed, rows):
    """The queries are the batch, so that a few are a decode step and many are a prefill."""
    choices = random.Random(seed)
    pick, keys = choices.choice, choices.choice([40, 64, 300, 1408, 2700])
    k, key = pick(
        [("T[N, HK, D]", "k[n, h // G, d]")] * 3
        + [
            ("T[HK, D, N]", "k[h // G, d, n]"),
            ("T[N, HK, D]", "k[page[n], h // G, d]"),
            ("f32[N, HK, D]", "T(k[n, h // G, d])"),
            ("T[N, HK, D]", "T(k[n, h // G, d] * g[d])"),
            ("i8[N, HK, D]", "T(k[n, h // G, d] / 64)"),
        ]
    )
    v, value = pick(
        [("T[N, HK, E]", "v[n, h // G, e]")] * 3
        + [
            ("T[HK, E, N]", "v[h // G, e, n]"),
            ("T[N, HK, E]", "v[page[n], h // G, e]"),
            ("T[N, HK, E]", "v[page[n // 64] // 2 + n % 64, h // G, e]"),
            ("f32[N, HK, E]", "T(v[n, h // G, e])"),
            ("i8[N, HK, E]", "v[n, 0, e]"),
        ]
    )
    score = pick(
        [
            "D**-0.5 * p[l, h, n]",
            "p[l, h, n] + bias[l, n]",
            "D**-0.5 * p[l, h, n] + sink[h] * (n - pos[l]) / N",
            "5 * tanh(p[l, h, n] / 40)",
            "0.1 * (p[l, h, n] + sum(q[l, h, d] * u[n, d] for d in D))",
            "0.1 * (p[l, h, n] + sum(r[l, h, d] * T(t[d, n] * 0.3) for d in R))",
            "p[l, h, n] / 8 if bias[l, n] > 0 else -inf",
        ]
    )
    span = pick(["N", "range(pos[l] + 1)", "range(pos[l] + 1)", "range(max(pos[l] - N // 3, 0), pos[l] + 1)"])
    more = pick(
        ["", "", ", {sink[h]: 0}", ", {0.1 * sum(q[l, h, d] * ok[l, n, d] for d in D): ov[l, n, e] for n in M}"]
    )
    text = f"""
        @kernel(batch=L{pick([", dynamic=[N]", ""])})
        def random(
            q: T[L, HQ, D], k: {k}, v: {v}, u: T[N, D], ok: T[L, M, D], ov: T[L, M, E], g: T[D], bias: T[L, N],
            r: T[L, HQ, R], t: T[R, N], sink: f32[HQ], page: i32[N], pos: i32[L], *,
            o: out(f32[L, HQ, E]), lse: out(f32[L, HQ]),
        ):
            G = HQ // HK
            p[l, h, n] = sum({pick(["q[l, h, d]"] * 4 + ["T(q[l, h, d] * g[d])"])} * {key} for d in D)
            o[l, h, e], lse[l, h] = attend({{({score}): {value} for n in {span}}}{more})
    """
    heads, depth = pick([(8, 8), (8, 2), (9, 3), (32, 2)]), pick([12, 32, 64, 80, 128, 192, 256, 512])
    sizes = dict(HQ=heads[0], HK=heads[1], D=depth, E=pick([depth, depth, 24, 128]), T=pick(_TYPES))
    return text, dict(
        L=rows, N=keys, M=20, R=pick([16, 64]), pos=[choices.randrange(keys) for _ in range(rows)], **sizes
    )


def recurrence(seed, rows):
    pick = random.Random(seed).choice
    shape, s = pick([("K, V", "s[b, h, i, j]")] * 3 + [("V, K", "s[b, h, j, i]")])
    decay = pick(["", " * exp(g[b, t, h, 0])", " * exp(g[b, t, h, i])"])
    recalled = f"sum({s} * k[b, t, h, i] for i in K) / K"
    written = pick(["v[b, t, h, j]", "(v[b, t, h, j] - known[b, h, j])"])
    result = pick(
        [
            f"sum({s} * q[b, t, h, i] for i in K)",
            f"sum({s} * q[b, t, h, i] for i in K) + v[b, t, h, j]",
            f"sum({s} * q[b, t, h, i] * k[b, t, h, i] for i in K)",
            f"mean(tanh({s}) for i in K)",
            f"sum({s} * q[b, t, h, i] for i in K) / sum(abs(q[b, t, h, i]) for i in K)",
        ]
    )
    text = f"""
        @kernel(batch=B, dynamic=[L])
        def random(
            q: T[B, L, H, K], k: T[B, L, H, K], v: T[B, L, H, V], g: T[B, L, H, K], h0: f32[B, H, {shape}], *,
            y: out(f32[B, L, H, V]), last: out(f32[B, H, {shape}]),
        ):
            s: state(f32[B, H, {shape}])
            {s} = h0{s[1:]}
            for t in L:
                known[b, h, j] = {recalled}
                {s} = {s}{decay} + k[b, t, h, i] * {written}
                y[b, t, h, j] = {result}
            last{s[1:]} = {s}
    """
    return text, dict(B=rows, L=3, H=4, K=pick([16, 32, 40, 64, 128, 256]), V=pick([16, 50, 64, 128]), T=pick(_TYPES))
