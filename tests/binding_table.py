"""Calls, and what every host must make of them: Python's runtime, generated Triton modules and the browser."""

from typing import NamedTuple

from deg.compiler.dtypes import NAMED_TYPES

SPEC = """
@kernel(batch=R)
@case(R=2, C=4, T=f32, W=f32)
@case(R=2, C=4, T=f16, W=f16)
def affine(x: T[*R, C], w: W[C] = 2, shift: f32 = C / 4, *, y: out(T[*R, C]), top: out(f32[*R]) = None):
    assert shift < 100, "not {shift}"
    y[r, c] = x[r, c] * w[c] + shift
    top[r] = C

@kernel(batch=P)
@case(P=2)
def lengths(starts: i32[P + 1], negate: bool = False, *, y: out(i32[P])):
    y[p] = -P if negate else P

@kernel(dynamic=[N])
@case(N=2)
def pad(x: f32[N], extra: i32 = 1, *, y: out(f32[N + extra])):
    y[i] = N

@kernel(dynamic=[N])
@case(N=2, value=1)
def fill(value: f32, *, y: out(f32[N])):
    y[i] = value

@kernel(dynamic=[N])
@case(N=2)
def unpack(q: u4[N], like: f32[N] = 0, *, y: out(i32[N])):
    y[i] = N

@kernel(dynamic=[N])
@case(N=2)
@case(N=2, KIND=i8)
@case(N=2, KIND=u4)
def widen(x: KIND[N], *, y: out(f32[N]), KIND: dtype = f16):
    y[i] = N

@kernel(dynamic=[N])
@case(N=2)
def narrow(x: f32[N], *, y: out(u4[N])):
    y[i] = 1

@kernel(dynamic=[N])
@case(N=2)
def side(square: f32[N * N], *, y: out(i32[N])):
    y[i] = N

@kernel(dynamic=[H, D])
@case(H=2, D=2)
def heads(x: f32[H * D], by_head: f32[H + 1] = 0, by_lane: f32[D] = 0, *, y: out(i32[H, D])):
    y[h, d] = 10 * H + D

@kernel(dynamic=[N])
@case(N=2)
def halve(x: f32[N], count: i32 = N, *, y: out(i32[count // 2])):
    y[i] = count

@kernel(dynamic=[A, B])
@case(A=1, B=1)
def outer(a: f32[A] = 1, b: f32[B] = 1, like: f32[1] = 0, *, y: out(f32[A, B])):
    y[i, j] = a[i] + b[j]

@kernel(dynamic=[N])
@case(N=10, p=0.5)
def share(x: f32[N], p: f32, *, y: out(i32[i32(N * p)]), z: out(i32[1 if N * p < 29 else 2])):
    y[j] = i32(N * p)
    z[j] = 1 if N * p < 29 else 2

@kernel(batch=B, dynamic=[N], distinct=[slot])
@case(B=2, N=3)
def place(slot: i32[B], like: f32[N], *, y: out(i32[N])):
    y[slot[b]] = b - 7
"""


class Ones(NamedTuple):
    """A tensor of ones, as an argument."""

    dtype: str
    shape: list


class OnHost(list):
    """Whole numbers that are not on the device, as an argument."""


def ones(*shape, dtype="f32"):
    return Ones(dtype, list(shape))


X = ones(2, 3, 4)
LIMIT = "2,146,435,072"

# What is expected is the type, shape and first element of each result, or else the message.
# In a message, {tensor} and {truth} stand for the host's own words.
CALLS = [
    ("affine", {"x": X}, [["f32", [2, 3, 4], 3]]),
    ("affine", {"x": ones(4, dtype="f16"), "shift": 2}, [["f16", [4], 4]]),
    ("affine", {"x": X, "w": ones(4), "shift": 0.5, "top": True}, [["f32", [2, 3, 4], 1.5], ["f32", [2, 3], 4]]),
    ("affine", {"x": X, "w": None, "y": ones(2, 3, 4), "top": False}, [["f32", [2, 3, 4], 3]]),
    ("affine", {"x": X, "top": ones(2, 3)}, [["f32", [2, 3, 4], 3]]),
    ("affine", {"x": ones(2, 0, 4)}, [["f32", [2, 0, 4], None]]),
    ("affine", {"x": None}, "`x` is missing; it should be T[*R, C]"),
    ("affine", {"x": 5}, "`x` should be {tensor} of T[*R, C], but is 5"),
    ("affine", {"x": X, "top": 1}, "`top` should be {tensor} of f32[*R], but is 1"),
    ("affine", {"x": ones(4, dtype="i32")}, "`x` should be f32, f16, bf16, e4m3 or e5m2, but is i32"),
    ("affine", {"x": X, "y": ones(2, 3, 4, dtype="f16")}, "`y` should be f32, like `x`, but is f16"),
    ("affine", {"x": X, "top": ones(2, 3, dtype="f16")}, "`top` should be f32, but is f16"),
    ("affine", {"x": ones()}, "`x` should have the shape [*R, C], but has []"),
    ("affine", {"x": X, "w": ones(1, 4)}, "`w` should have the shape [C], but has [1, 4]"),
    ("affine", {"x": X, "w": ones(5)}, "`w` should have the shape [C] = [4] (C from `x`), but has [5]"),
    ("affine", {"x": X, "y": ones(3, 2, 4)}, "`y` should have the leading axes [2, 3], like `x`, but has [3, 2]"),
    (
        "affine", {"x": X, "y": ones(2, 3, 5)},
        "`y` should have the shape [*R, C] = [6, 4] (R from `x`, C from `x`), but has [2, 3, 5]",
    ),
    ("affine", {"x": X, "shift": 100.5}, 'it needs `shift < 100 ("not {shift}")`, but shift = 100.5'),
    ("affine", {"x": ones(2**16, 2**15, 0)}, f"R should be within the limit of {LIMIT}, but is 2,147,483,648"),
    ("lengths", {"starts": ones(4, dtype="i32")}, [["i32", [3], 3]]),
    ("lengths", {"starts": ones(4, dtype="i32"), "negate": True}, [["i32", [3], -3]]),
    ("lengths", {"starts": ones(4, dtype="i32"), "negate": 1}, [["i32", [3], -3]]),
    ("lengths", {"starts": ones(4, dtype="i32"), "negate": 7}, "`negate` should be {truth}, but is 7"),
    ("lengths", {"starts": ones(0, dtype="i32")}, "`starts` should have the shape [P + 1] = [1], but has [0]"),
    ("pad", {"x": ones(2), "extra": 3}, [["f32", [5], 2]]),
    ("pad", {"x": ones(2), "extra": 1.5}, "`extra` should be a whole number that fits in 32 bits, but is 1.5"),
    ("pad", {"x": ones(2), "extra": 2**31}, "`extra` should be a whole number that fits in 32 bits, but is 2147483648"),
    (
        "pad", {"x": ones(2), "extra": -9},
        f"`y` would have the shape [N + extra] = [-7] (N from `x`), outside the limits of 0 and {LIMIT}",
    ),
    ("fill", {"value": 3, "y": ones(2)}, [["f32", [2], 3]]),
    ("fill", {"value": None, "y": ones(2)}, "`value` is missing; it should be f32"),
    ("fill", {"value": 3}, "no argument settles N, on which the shape of `y` depends; pass `y` as a tensor"),
    ("unpack", {"q": ones(2, dtype="u8")}, [["i32", [4], 4]]),
    ("unpack", {"q": ones(2, dtype="u8"), "like": ones(3)}, [["i32", [3], 3]]),
    ("unpack", {"q": ones(2)}, "`q` should be u4, packed in u8, but is f32"),
    (
        "unpack", {"q": ones(2, dtype="u8"), "like": ones(5)},
        "`q` should have the shape [N] = [5] (N from `like`, 2 values a byte), but has [2]",
    ),
    ("widen", {"x": ones(3, dtype="f16")}, [["f32", [3], 3]]),
    ("widen", {"x": ones(3, dtype="i8"), "KIND": "i8"}, [["f32", [3], 3]]),
    ("widen", {"x": ones(3, dtype="u8"), "KIND": "u4"}, [["f32", [6], 6]]),
    ("widen", {"x": ones(3)}, "`x` should be f16, like the parameter `KIND`, but is f32"),
    ("widen", {"x": ones(3), "KIND": 8}, f"`KIND` should be one of {', '.join(NAMED_TYPES)}, but is 8"),
    ("narrow", {"x": ones(3)}, [["u8", [2], 17]]),
    ("side", {"square": ones(49)}, [["i32", [7], 7]]),
    ("side", {"square": ones(50)}, "`square` should have the shape [N * N] = [64], but has [50]"),
    ("heads", {"x": ones(6), "by_head": ones(3)}, [["i32", [2, 3], 23]]),
    ("heads", {"x": ones(6), "by_lane": ones(2)}, [["i32", [3, 2], 32]]),
    ("heads", {"x": ones(6)}, "no argument settles H, on which the shape of `x` depends"),
    ("halve", {"x": ones(5)}, [["i32", [2], 5]]),
    ("halve", {"x": ones(5), "y": ones(2, dtype="i32")}, [["i32", [2], 5]]),
    ("halve", {"x": ones(5), "y": ones(4, dtype="i32")}, [["i32", [4], 8]]),
    ("outer", {"a": ones(2), "y": ones(2, 3)}, [["f32", [2, 3], 2]]),
    (
        "outer", {"b": ones(3), "y": ones(2, 4)},
        "`y` should have the shape [A, B] = [2, 3] (B from `b`), but has [2, 4]",
    ),
    ("share", {"x": ones(10), "p": 0.7}, [["i32", [7], 7], ["i32", [1], 1]]),
    ("share", {"x": ones(100), "p": 0.29}, [["i32", [28], 28], ["i32", [1], 1]]),
    ("place", {"slot": OnHost([-1, 3, 0, 3, -1]), "like": ones(3)}, [["i32", [3], -5]]),
    (
        "place", {"slot": OnHost([-1, 2, 0, 2, -1]), "like": ones(3)},
        "the values of `slot` should differ, but 2 is there twice; mark an unused row with -1",
    ),
]  # fmt: skip

IDS = [f"{name}-{place}" for place, (name, _, _) in enumerate(CALLS)]


def outcome_for(name, expected, tensor, truth="True or False"):
    if isinstance(expected, str):
        return f"{name}: {expected}".replace("{tensor}", tensor).replace("{truth}", truth)
    return expected
