"""Builds hold to the manifest's schema, and the schema to the compiler and the manual."""

import copy
import json
import os
import re

import pytest
from jsonschema import Draft202012Validator
from support import ROOT, SPECS

from deg.backends.build.manifest import dispatches_in
from deg.commands.compile import compile_specs
from deg.compiler.ir import host

SCHEMA = json.loads((ROOT / "backends/build/manifest.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)

SPEC = """
@kernel(batch=B, dynamic=[L])
@case(B=2, L=3)
def turn(x: f32[B, L], by: f32[1] = 1, *, y: out(f32[B, L])):
    assert L < 100
    s: state(f32[B])
    for t in L:
        s[b] = s[B - 1 - b] + x[b, t] * by[0]
        y[b, t] = s[b]

@kernel(batch=B, dynamic=[N], distinct=[slot])
@case(N=4, slot=[2, 0])
def bump(pool: inout(f32[N]), slot: i32[B]):
    pool[slot[b]] = pool[slot[b]] + 1

@kernel(batch=M, typical={M: 8})
@case(M=2, K=256, N=64, T=f16, w=q4_0)
def product(x: T[M, K], w: T[N, K], *, y: out(T[M, N])):
    y[m, n] = sum(x[m, k] * w[n, k] for k in K)

@kernel(batch=M)
@case(M=2, K=64, N=64, T=f16)
def dense(x: T[M, K], w: T[N, K], *, y: out(T[M, N])):
    y[m, n] = sum(x[m, k] * w[n, k] for k in K)
"""


def built(folder, backend, *arguments):
    compile_specs.main([*map(str, arguments), "-b", backend, "-o", str(folder), "-j1"], standalone_mode=False)
    return json.loads((folder / backend / "manifest.json").read_text())


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schema")
    (spec := folder / "test.deg").write_text(SPEC)
    small = ["-k", "turn", "-k", "bump"]
    builds = [("wgsl", "-k", "product"), ("spirv", *small), ("triton", *small)]
    builds += [("glsl", "-k", "dense", "-t", "sm_90"), ("triton", "-k", "dense", "-t", "sm_90")]
    return [built(folder, backend, spec, *flags) for backend, *flags in builds]


def keys_in(value, wanted=None):
    """The keys of all its objects, or with `wanted`, of those under that key."""
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    own = () if not isinstance(value, dict) else value.get(wanted, ()) if wanted else value
    return {*own}.union(*(keys_in(part, wanted) for part in parts))


def test_builds_hold_to_it_and_use_every_field(manifests):
    Draft202012Validator.check_schema(SCHEMA)
    for manifest in manifests:
        VALIDATOR.validate(manifest)
    assert keys_in(SCHEMA, "properties") - keys_in(manifests) == set()


def test_the_released_manifest_holds_to_it():
    VALIDATOR.validate(json.loads((ROOT / "tests/released/manifest.json").read_text()))


@pytest.mark.skipif(not os.environ.get("DEG_TEST_SLOW"), reason="takes many minutes; set DEG_TEST_SLOW=1")
@pytest.mark.parametrize(("backend", "target"), [("wgsl", "portable"), ("glsl", "sm_90"), ("triton", "sm_90")])
def test_the_library_holds_to_it(tmp_path, backend, target):
    VALIDATOR.validate(built(tmp_path, backend, SPECS, "-t", target))


@pytest.mark.parametrize(
    "change",
    [{"groups": ["cube", 2]}, {"groups": ["add", 1, ["neg"]]}, {"groups": ["has", 1]}, {"colour": 1}, {"forms": []}],
    ids=str,
)
def test_it_refuses_a_damaged_dispatch(manifests, change):
    manifest = copy.deepcopy(manifests[1])
    del manifest["kernels"]["turn"]
    next(iter(dispatches_in(manifest["kernels"]["bump"]["variants"][0]["steps"]))).update(change)
    assert not VALIDATOR.is_valid(manifest)


def test_it_has_every_operation_and_the_manual_has_all_of_it():
    operations = set(SCHEMA["$defs"]["operation"]["prefixItems"][0]["enum"])
    assert operations == {*host.OPERATIONS, "let", "has", "text"}
    page = (ROOT / "docs/manifest.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]*)\|", page[page.index("## Expressions") : page.index("## Formats")], re.M)
    assert set(re.findall(r"`(\w+)`", "".join(rows))) == operations
    assert keys_in(SCHEMA, "properties") - set(re.findall(r"`(\w+)`", page)) == set()
