"""How WGSL and GLSL spell types and operations. To add a builtin, add a row; `listing.spell` reads the forms.

A key may end in `.dtype`, for the type of the result. Names that start with `deg_` are in templates/shader/helpers.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    types: dict[str, str]
    operations: dict[str, str]


_SAME_NAME = ("exp", "exp2", "sqrt", "abs", "floor")
_HELPERS = ("log", "log2", "tanh", "sigmoid", "erf", "sin", "cos")

# Comparisons are bracketed because WGSL would read `f(a < b, c >= d)` as a template.
_COMMON = {
    **{name: f"{name}({{0}})" for name in _SAME_NAME},
    **{name: f"deg_{name}({{0}})" for name in _HELPERS},
    **{name: f"deg_{name}({{0}}, {{1}})" for name in ("pow", "floordiv", "mod", "pack_f16", "pack_bf16")},
    "add": " + ", "sub": " - ", "mul": " * ", "quick_div": " / ", "div": "deg_divide({0}, {1})", "div.f64": " / ",
    "neg": "(-{1})", "round32": "{1}", "fma": "fma({0}, {1}, {2})", "min": "min({0}, {1})", "max": "max({0}, {1})",
    "and": " & ", "or": " | ", "xor": " ^ ", "and.bool": " && ", "or.bool": " || ", "not": "!{1}",
    "lt": "({2} < {3})", "le": "({2} <= {3})", "eq": "({2} == {3})", "ge": "({2} >= {3})", "ne": "({2} != {3})",
    "convert.f16": "deg_round_f16({0})", "convert.bf16": "deg_round_bf16({0})", "saturate": "deg_saturate({0})",
    "as_bool": "(({1} & 0xffu) != 0u)",
}  # fmt: skip

WGSL = Dialect(
    types={
        "f32": "f32", "f16": "f32", "bf16": "f32", "i32": "i32", "i8": "i32", "u8": "i32", "bool": "bool", "u32": "u32",
        "u32x2": "vec2u", "u32x4": "vec4u", "f32x4": "vec4f", "i32x4": "vec4i",
    },
    operations=_COMMON | {
        "rsqrt": "inverseSqrt({0})", "round": "round({0})", "select": "select({2}, {1}, {0})",
        "and.bool": " & ", "or.bool": " | ", "shl": "({2} << u32({1}))", "shr": "({2} >> u32({1}))",
        "quot": "i32(u32({0}) / u32({1}))", "rem": "i32(u32({0}) % u32({1}))",
        "as_f32": "bitcast<f32>({0})", "as_i32": "i32({0})", "f32_bits": "bitcast<u32>({0})", "bits": "u32({0})",
        "as_f16": "unpack2x16float({0}).x", "high_f16": "unpack2x16float({0}).y",
        "as_bf16": "bitcast<f32>({1} << 16u)", "high_bf16": "bitcast<f32>({1} & 0xffff0000u)",
        "as_u8": "i32({1} & 0xffu)", "as_i8": "(i32({1} << 24u) >> 24u)", "shift_down": "({2} >> u32({1}))",
        "low_bits": "extractBits({0}, 0u, u32({1}))", "insert": "({3} | ({4} << u32({2})))",
        "uniform": "deg_uniform({0})", "uniform.bool": "(deg_uniform(i32({0})) != 0)",
    },
)  # fmt: skip

GLSL = Dialect(
    types={
        "f64": "double", "f32": "float", "f16": "float", "bf16": "float", "i32": "int", "i8": "int", "u8": "int",
        "bool": "bool", "u32": "uint", "u32x2": "uvec2", "u32x4": "uvec4", "f32x4": "vec4", "i32x4": "ivec4",
        "sums": "Sums", "lefts": "Lefts", "rights": "Rights",
    },
    operations=_COMMON | {
        "rsqrt": "inversesqrt({0})", "round": "roundEven({0})", "select": "({3} ? {4} : {5})",
        "shl": " << ", "shr": " >> ", "quot": "int(uint({0}) / uint({1}))", "rem": "int(uint({0}) % uint({1}))",
        "as_f32": "uintBitsToFloat({0})", "as_i32": "int({0})", "f32_bits": "floatBitsToUint({0})", "bits": "uint({0})",
        "as_f16": "unpackHalf2x16({0}).x", "high_f16": "unpackHalf2x16({0}).y",
        "as_bf16": "uintBitsToFloat({1} << 16)", "high_bf16": "uintBitsToFloat({1} & 0xffff0000u)",
        "as_u8": "int({1} & 0xffu)", "as_i8": "(int({1} << 24) >> 24)", "shift_down": " >> ",
        "low_bits": "bitfieldExtract({0}, 0, {1})", "insert": "({3} | ({4} << {5}))",
        "as_f64": "packDouble2x32({0})", "f64_bits": "unpackDouble2x32({0})", "uniform": "{1}",
        "zeros": "Sums(0.0)", "subgroup": "int(gl_SubgroupID)", "row_scales": "deg_row_scales({0})",
        "mma": "coopMatMulAdd({0}, {1}, {2})",
    },
)  # fmt: skip

DIALECTS = {"wgsl": WGSL, "glsl": GLSL}
