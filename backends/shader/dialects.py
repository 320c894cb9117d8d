"""How WGSL and GLSL spell types and operations. A builtin is one entry, and a dtype one row.

`listing.spell` reads the forms. A key may end in `.dtype`, for the type of the result. Names that start with
`deg_` are in templates/shader/helpers.
"""

from dataclasses import dataclass
from typing import NamedTuple

from deg.compiler.dtypes import FP8


class Stored(NamedTuple):
    """How a shader holds a dtype."""

    register: str
    read: str
    """From the low bits of a word."""
    bits: str
    """To the bits of a word. A 16-bit float packs two values, and rounds them."""
    read_high: str = ""
    """From the high half of a word."""
    rounded: str = ""
    """The nearest value, of an f32."""
    rough_bits: str = ""
    """As `bits`, in fewer instructions, where a tie may go either way."""


@dataclass(frozen=True)
class Dialect:
    types: dict[str, str]
    operations: dict[str, str]


def _dialect(dtypes: dict[str, Stored], types: dict[str, str], operations: dict[str, str]) -> Dialect:
    for name, row in dtypes.items():
        types[name] = row.register
        forms = {f"as_{name}": row.read, f"{name}_bits": row.bits, f"high_{name}": row.read_high}
        operations |= forms | {f"convert.{name}": row.rounded, f"{name}_rough_bits": row.rough_bits or row.bits}
    return Dialect(types, _COMMON | operations)


_SAME_NAME = ("exp", "exp2", "sqrt", "abs", "floor")
_HELPERS = ("log", "log2", "tanh", "sigmoid", "erf", "sin", "cos")

# Comparisons are bracketed because WGSL would read `f(a < b, c >= d)` as a template.
_COMMON = {
    **{name: f"{name}({{0}})" for name in _SAME_NAME},
    **{name: f"deg_{name}({{0}})" for name in _HELPERS},
    **{name: f"deg_{name}({{0}}, {{1}})" for name in ("pow", "floordiv", "mod")},
    "add": " + ", "sub": " - ", "mul": " * ", "quick_div": " / ", "div": "deg_divide({0}, {1})", "div.f64": " / ",
    "neg": "(-{1})", "round32": "{1}", "fma": "fma({0}, {1}, {2})", "min": "min({0}, {1})", "max": "max({0}, {1})",
    "and": " & ", "or": " | ", "xor": " ^ ", "and.bool": " && ", "or.bool": " || ", "not": "!{1}",
    "lt": "({2} < {3})", "le": "({2} <= {3})", "eq": "({2} == {3})", "ge": "({2} >= {3})", "ne": "({2} != {3})",
    "saturate": "deg_saturate({0})", "fence": "deg_fence({0})", "fence.f64": "deg_fence_f64({0})", "decoded": "{1}",
}  # fmt: skip
_F16 = {"bits": "deg_pack_f16({0}, {1})", "rounded": "deg_round_f16({0})"}
_BF16 = {"bits": "deg_pack_bf16({0}, {1})", "rounded": "deg_round_bf16({0})", "rough_bits": "deg_rough_bf16({0}, {1})"}

WGSL = _dialect(
    {
        "f32": Stored("f32", "bitcast<f32>({0})", "bitcast<u32>({0})"),
        "f16": Stored("f32", "unpack2x16float({0}).x", read_high="unpack2x16float({0}).y", **_F16),
        "bf16": Stored("f32", "bitcast<f32>({1} << 16u)", read_high="bitcast<f32>({1} & 0xffff0000u)", **_BF16),
        **dict.fromkeys(FP8, Stored("i32", "i32({1} & 0xffu)", "u32({0})")),  # as its code
        "i32": Stored("i32", "i32({0})", "u32({0})"),
        "u32": Stored("u32", "{1}", "{1}"),
        "i16": Stored("i32", "(i32({1} << 16u) >> 16u)", "u32({0})"),
        "u16": Stored("i32", "i32({1} & 0xffffu)", "u32({0})"),
        "i8": Stored("i32", "(i32({1} << 24u) >> 24u)", "u32({0})"),
        "u8": Stored("i32", "i32({1} & 0xffu)", "u32({0})"),
        "bool": Stored("bool", "(({1} & 0xffu) != 0u)", "u32({0})"),
    },
    {"u32x2": "vec2u", "u32x4": "vec4u", "f32x4": "vec4f", "i32x4": "vec4i"},
    {
        "rsqrt": "inverseSqrt({0})", "round": "round({0})", "select": "select({2}, {1}, {0})",
        "and.bool": " & ", "or.bool": " | ", "shl": "({2} << u32({1}))", "shr": "({2} >> u32({1}))",
        "quot": "i32(u32({0}) / u32({1}))", "rem": "i32(u32({0}) % u32({1}))", "shift_down": "({2} >> u32({1}))",
        "low_bits": "extractBits({0}, 0u, u32({1}))", "insert": "({3} | ({4} << u32({2})))",
        "uniform": "deg_uniform({0})", "uniform.bool": "(deg_uniform(i32({0})) != 0)",
    },
)  # fmt: skip

GLSL = _dialect(
    {
        "f64": Stored("double", "packDouble2x32({0})", "unpackDouble2x32({0})"),
        "f32": Stored("float", "uintBitsToFloat({0})", "floatBitsToUint({0})"),
        "f16": Stored("float", "unpackHalf2x16({0}).x", read_high="unpackHalf2x16({0}).y", **_F16),
        "bf16": Stored("float", "uintBitsToFloat({1} << 16)", read_high="uintBitsToFloat({1} & 0xffff0000u)", **_BF16),
        **dict.fromkeys(FP8, Stored("int", "int({1} & 0xffu)", "uint({0})")),
        "i32": Stored("int", "int({0})", "uint({0})"),
        "u32": Stored("uint", "{1}", "{1}"),
        "i16": Stored("int", "(int({1} << 16) >> 16)", "uint({0})"),
        "u16": Stored("int", "int({1} & 0xffffu)", "uint({0})"),
        "i8": Stored("int", "(int({1} << 24) >> 24)", "uint({0})"),
        "u8": Stored("int", "int({1} & 0xffu)", "uint({0})"),
        "bool": Stored("bool", "(({1} & 0xffu) != 0u)", "uint({0})"),
    },
    {
        "u32x2": "uvec2", "u32x4": "uvec4", "f32x4": "vec4", "i32x4": "ivec4",
        "sums": "Sums", "lefts": "Lefts", "rights": "Rights",
    },
    {
        "rsqrt": "inversesqrt({0})", "round": "roundEven({0})", "select": "({3} ? {4} : {5})",
        "shl": " << ", "shr": " >> ", "quot": "int(uint({0}) / uint({1}))", "rem": "int(uint({0}) % uint({1}))",
        "shift_down": " >> ", "low_bits": "bitfieldExtract({0}, 0, {1})", "insert": "({3} | ({4} << {5}))",
        "uniform": "{1}", "zeros": "Sums(0.0)", "subgroup": "int(gl_SubgroupID)", "row_scales": "deg_row_scales({0})",
        "same_in_subgroup": "subgroupShuffle({0}, 0u)",
        "mma": "coopMatMulAdd({0}, {1}, {2})",
        "pair_codes": "deg_pair_codes({0}, {1}, {2}, {3})", "pair_line": "deg_pair_line({0}, {1})",
    },
)  # fmt: skip

DIALECTS = {"wgsl": WGSL, "glsl": GLSL}
