"""The C host's own behaviour, on a portable build: binding, plans, memory, errors, and its example."""

import dataclasses
import json
import re
import shlex
import sys
from pathlib import Path

import binding_table
import numpy as np
import pytest
from binding_table import CALLS, IDS, Ones
from c_driver import SCRATCH, STRICT, Host, Refused, Tensor, build, run
from calls import assert_same_bits, ints, normal
from support import BF16, F16, F32, ROOT, has_gpu, load_text

import deg
from deg.backends.build import c_tables, profiles
from deg.blocks import random_blocks
from deg.commands.compile import compile_specs
from deg.compiler.dtypes import DTYPES
from deg.samples import poison

FUNCTIONS = "exp exp2 expm1 log log1p log2 sqrt rsqrt tanh sigmoid erf sin cos abs floor round f16 bf16 e4m3 e5m2 i8"
FORMULAS = [
    *(f"{name}(a)" for name in FUNCTIONS.split()),
    *(f"a {op} b" for op in ("+", "-", "*", "/", "**", "<", "<=", "==")),
    *(f"m {op} n" for op in ("//", "%", "&", "|", "^")),
    *("m << (n & 3)", "m >> (n & 3)", "min(a, b)", "max(a, b)", "-a", "[3, 5, 7][n]", "m * m * n % 1001"),
]
FILLED = ["f32", "f16", "bf16", "e4m3", "e5m2", "i16", "u8"]

SPEC = f"""{binding_table.SPEC}
@kernel(batch=R)
@case(R=2, C=6)
def twice(x: f16[R, C], *, y: out(f16[R, C], reuses=x)):
    y[r, c] = 2 * x[r, c]

@kernel(batch=B, dynamic=[L])
@case(B=2, L=3)
def mix(x: f32[B, L], *, y: out(f32[B, L])):
    s: state(f32[B])
    for t in L:
        s[b] = s[B - 1 - b] + x[b, t]
        y[b, t] = s[b]

@kernel(batch=S, dynamic=[V])
@case(V=3, ids=[0])
@case(V=140000, ids=[0])
def pick(table: i32[V, 256], ids: i32[S], *, y: out(i32[S])):
    y[s] = table[ids[s], 255]

@kernel(batch=R)
@case(R=2, C=512, w=q6_k)
def decode(w: f32[R, C], *, y: out(f32[R, C])):
    y[r, c] = w[r, c]

@kernel(dynamic=[N])
@case(N=2)
def count(x: f32[N], *, y: out(f32[1])):
    s: state(f32[1])
    for t in N:
        s[i] = s[i] + x[t]
    y[i] = s[i]

@kernel
@case(int=1, new=1)
def größe(int: i32, new: f32, NULL: f32[1] = 1, *, 层: out(f32[1])):
    "*/ ??/\\n\\\\"
    assert int < 5, '"%s??/\\\\'
    层[i] = int + new + NULL[i]

@kernel
@case(a=1, b=1, m=1, n=1)
def on_host(a: f32, b: f32, m: i32, n: i32, {", ".join(f"v{at}: f32 = {one}" for at, one in enumerate(FORMULAS))},
            *, y: out(f32[{len(FORMULAS)}])):
    y[i] = {" ".join(f"v{at} if i == {at} else" for at in range(len(FORMULAS)))} 0

@kernel
@case()
def filled({", ".join(f"x{at}: {one}[3] = {200 if one[0] in 'iu' else -0.0137}" for at, one in enumerate(FILLED))},
           *, y: out(f32[{len(FILLED)}])):
    y[i] = {" ".join(f"x{at}[2] if i == {at} else" for at in range(len(FILLED)))} 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("c")
    (place / "test.deg").write_text(SPEC, encoding="utf-8")
    return build(place, place / "test.deg")


@pytest.fixture(scope="module")
def running(folder):
    with Host(folder) as started:
        yield started


@pytest.fixture
def host(running):
    running.used = SCRATCH
    running.begin()
    return running


def expressible(name, arguments, expected):
    """C's types leave no way to pass a number for a tensor, a fraction for an integer, or a wish for a new output."""
    tensors = {key for key, one in load_text(SPEC)[name].spec.parameters.items() if one.is_tensor}
    odd = [key for key, one in arguments.items() if key in tensors and not isinstance(one, Ones | None)]
    return not odd and arguments.get("extra") != 1.5 and arguments.get("KIND") != 8


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [pytest.param(*call, id=label) for call, label in zip(CALLS, IDS, strict=True) if expressible(*call)],
)
def test_the_table_of_calls(host, name, arguments, expected):
    arguments = {k: np.ones(v.shape, DTYPES[v.dtype].numpy) if isinstance(v, Ones) else v for k, v in arguments.items()}
    if isinstance(expected, str):
        with pytest.raises(Refused) as refusal:
            host.call(name, **arguments)
        assert str(refusal.value) == "ARGUMENT " + binding_table.outcome_for(
            name, expected, "a tensor", "true or false"
        )
        return
    results = host.kernels[name]["results"]
    made = {key: poison(shape, DTYPES[dtype].numpy) for key, (dtype, shape, _) in zip(results, expected, strict=True)}
    got = host.call(name, **made | arguments)
    assert [next(iter(got[key].ravel().tolist()), None) for key in results] == [first for *_, first in expected]


@pytest.mark.parametrize("language", ["gcc -std=c99", "g++ -x c++ -std=c++11"])
def test_it_compiles_with_no_warning(folder, language):
    run(*language.split(), *STRICT, "-pedantic", "-fsyntax-only", folder / "deg.c")


def test_it_has_every_operation():
    source = (ROOT / "runtime/c/expression.c").read_text()
    assert set(re.findall(r"DEG_OP_(\w+)", source)) == {name.upper() for name in c_tables.OPERATIONS}


@pytest.mark.parametrize("values", [(2.5, 0.3, 7, 2), (-3.5, 2, -7, 2), (300.1, -1, 2**30 + 1, -3), (1e-6, 1e-6, 5, 0)])
def test_operations_mean_what_they_do_in_python(host, values):
    arguments = dict(zip("abmn", values, strict=True))
    got = host.call("on_host", **arguments, y=poison([len(FORMULAS)], F32))["y"]
    np.testing.assert_array_equal(got, load_text(SPEC).on_host(**arguments, backend="vulkan"))


def test_an_absent_input_of_each_type_is_filled_with_its_constant(host):
    want = [F32.type(DTYPES[one].numpy.type(200 if one[0] in "iu" else -0.0137)) for one in FILLED]
    assert host.call("filled", y=poison([len(FILLED)], F32))["y"].tolist() == want


def test_names_and_text_that_mean_something_in_c(host):
    assert host.call("größe", int=2, new=0.5, 层=poison([1], F32))["层"] == 3.5
    with pytest.raises(Refused, match=re.escape("""größe: it needs `int < 5 ('"%s??/""")):
        host.call("größe", int=5, new=0, 层=poison([1], F32))


def test_a_repeated_plan_over_many_pages_of_descriptors_and_a_reused_recorder(host):
    x = normal(3, 600)
    for length in (600, 5, 550):
        got = host.call("mix", x=x[:, :length], y=poison([3, length], F32))["y"]
        assert_same_bits(got, load_text(SPEC).mix(x[:, :length], backend="vulkan"))


def test_calls_in_one_command_buffer_wait_for_each_other_and_share_scratch(host):
    x, y = host.put(np.ones((2, 4), F32)), host.put(poison([2, 4], F32))
    for source, target in [(x, y), (y, x), (x, y)]:
        host.record("affine", x=source, y=target)
    host.ask("submit")
    assert (host.get(y) == 15).all()


def test_in_place_and_between_neighbours_in_one_word(host):
    x = np.arange(18, dtype=F16).reshape(3, 6)
    assert_same_bits(host.call("twice", x=x, y=x)["y"], 2 * x)
    whole = host.put(x)
    row = [Tensor(whole.offset + 12 * at, whole.size - 12 * at, "f16", (1, 6)) for at in range(3)]
    host.begin()
    host.record("twice", x=row[0], y=row[1])
    host.ask("submit")
    assert_same_bits(host.get(whole), np.stack([x[0], 2 * x[0], x[2]]))


def test_a_tensor_over_the_binding_limit_is_bound_in_pieces(host):
    rows = [5, 131071, 131072, 139999]
    table = Tensor(host.reserve(140000 * 1024), 140000 * 1024, "i32", (140000, 256))
    for row in rows:
        host.write(table.offset + 1024 * row + 1020, ints(row).tobytes())
    host.record("pick", table=table, ids=host.put(ints(*rows)), y=(y := host.put(ints(0, 0, 0, 0))))
    host.ask("submit")
    assert host.get(y).tolist() == rows


def test_blocks_are_laid_out_as_the_kernels_read_them(host):
    w = random_blocks(deg.ops.q6_k, [3, 512], np.random.default_rng(0))
    assert_same_bits(
        host.call("decode", w=w, y=poison([3, 512], F32))["y"],
        load_text(SPEC).decode(deg.packed(w.raw, "q6_k"), backend="vulkan"),
    )
    with pytest.raises(Refused, match="NOT_BUILT deg: this build has no rows of 256 values in the format `q6_k`"):
        host.put(random_blocks(deg.ops.q6_k, [1, 256], np.random.default_rng(0)))


def test_scratch_is_counted_without_memory_and_too_little_is_refused(host):
    bare = Tensor(0, 0, "f32", (1000, 4), has_buffer=False)
    host.begin(records=False)
    needed = host.record("affine", x=bare, y=bare)
    x, y = host.put(np.ones((1000, 4), F32)), host.put(np.zeros((1000, 4), F32))
    host.begin(needed - 1)
    with pytest.raises(Refused, match="SCRATCH affine: it needs 4,352 bytes of scratch, and has 4,351"):
        host.record("affine", x=x, y=y)
    host.ask("submit")
    assert not host.get(y).any()


AT = SCRATCH + 1024


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, "ARGUMENT affine: `y` is missing; it should be f32[2, 4]"),
        ({"x": {"has_buffer": False}}, "`x` has no buffer"),
        ({"x": {"size": 31}}, "the memory of `x` should have 32 bytes, to end on a multiple of 16, but has 31"),
        ({"x": {"size": -1}}, "the memory of `x` needs an offset and a size in bytes"),
        ({"x": {"offset": AT + 4}}, "the offset of `x` should be a multiple of 16"),
        ({"x": {"offset": 256}}, "`x` overlaps the scratch"),
        ({"y": {"offset": AT + 16}}, "`y` is written, so it should not overlap `x`, but does"),
        ({"x": {"dtype": 99}}, "the dtype of `x` cannot be 99"),
        ({"x": {"dtype": 0}}, "the dtype of `x` cannot be 0"),
        ({"x": {"format": "q4_0"}}, "`x` should have a dtype or a format, but has both"),
        ({"x": {"shape": (1,) * 9}}, "the rank of `x` is over the limit of 8"),
        ({"x": {"shape": (-2, 4)}}, "axis 0 of `x` has a negative length"),
        ({"x": {"shape": (2**62, 2**62, 4)}, "y": None}, "R should be within the limit of 2,146,435,072"),
        ({"x": {"shape": (2**30, 4)}, "y": {"shape": (2**30, 4)}}, "LIMIT affine: `x` has 17,179,869,184 bytes, over"),
        ({"x": {"dtype": 0, "format": "q4_0"}}, "NOT_BUILT affine: no variant was built for this call"),
    ],
)
def test_a_bad_tensor_is_named(host, change, message):
    tensors = {"x": Tensor(AT, 32, "f32", (2, 4)), "y": Tensor(AT + 64, 32, "f32", (2, 4))}
    tensors |= {name: fields and tensors[name]._replace(**fields) for name, fields in change.items()}
    with pytest.raises(Refused, match=re.escape(message)):
        host.record("affine", **tensors)


@pytest.mark.skipif(has_gpu(), reason="only lavapipe limits its loops, and binds so little")
def test_what_lavapipe_cannot_do_is_refused(host):
    with pytest.raises(Refused, match=r"LIMIT count: a thread would loop about 70,000 times, and llvmpipe"):
        host.call("count", x=np.ones(70000, F32), y=poison([1], F32))
    large = Tensor(AT, 2**28, "f32", (2**24, 4))
    with pytest.raises(Refused, match=r"(?s)NOT_BUILT .*Build it in pieces with:.* --set R=16777216 --set C=4"):
        host.record("affine", x=large, y=large)


def test_the_command_in_the_error_builds_the_missing_variant(host, tmp_path, monkeypatch):
    with pytest.raises(Refused, match="NOT_BUILT affine: no variant") as refusal:
        host.call("affine", x=np.ones(5, BF16), y=np.ones(5, BF16))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.deg").write_text(SPEC, encoding="utf-8")
    compile_specs.main(shlex.split(str(refusal.value).splitlines()[-1])[1:], standalone_mode=False)
    assert "C=5 T=bf16 W=f32" in (tmp_path / "DIR/spirv/deg.h").read_text()


@pytest.mark.parametrize(
    ("change", "need"),
    [({"name": "Another GPU"}, "that model"), ({"subgroup": 128}, "a least subgroup size of 128"), (None, "a GPU of")],
)
def test_the_wrong_device_is_refused(tmp_path, change, need):
    own = deg.device("vulkan").target
    target = ("gfx1100" if "NVIDIA" in own.name else "sm_90") if change is None else tmp_path / "gpu.json"
    (tmp_path / "gpu.json").write_text(
        json.dumps(profiles.describe({"vulkan": dataclasses.replace(own, **change or {})}))
    )
    with pytest.raises(Refused) as refusal, Host(build(tmp_path, "-k", "advance", "-t", target), sanitize=False):
        pass
    assert re.match(
        f"DEVICE deg: this build is for .*, and needs {need}.*the device is {re.escape(own.name)}", str(refusal.value)
    )


def test_the_example_builds_with_cmake_and_runs(tmp_path):
    compiler = Path(sys.executable).with_name("deg-compile")
    run(
        "cmake",
        "-S",
        ROOT / "examples/vulkan_c",
        "-B",
        tmp_path,
        f"-DDEG_COMPILE={compiler}",
        "-DCMAKE_C_FLAGS=-Wall -Werror",
    )
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "example").splitlines()[-1] in (ROOT / "docs/c.md").read_text()
    (snippet,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c.md").read_text(), re.S)
    function = f"void f(deg_recorder *recorder, VkBuffer buffer, deg_error error) {{{snippet}}}"
    wrapped = f'#include <stdio.h>\n#include "deg.h"\n{function}'
    run("gcc", "-std=c99", *STRICT, "-fsyntax-only", "-I", tmp_path / "generated/spirv", "-xc", "-", input=wrapped)
