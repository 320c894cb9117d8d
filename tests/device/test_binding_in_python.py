"""The table of calls, on the two hosts in Python."""

import pytest
import torch
from binding_table import CALLS, IDS, SPEC, Ones, OnHost, outcome_for
from generated_modules import generated
from host_samples import chained_length, chained_spec
from support import SPECS, has_gpu, load_text

import deg
from deg.runtime import tensors

DEVICE = "cuda" if has_gpu() else "cpu"


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binding")
    (folder / "table.deg").write_text(SPEC, encoding="utf-8")
    return generated(folder, folder / "table.deg")


def outcome(function, arguments, refusal, **options):
    made = {
        name: torch.ones(one.shape, dtype=tensors.torch_dtype(one.dtype), device=DEVICE)
        for name, one in arguments.items()
        if isinstance(one, Ones)
    }
    made |= {name: torch.tensor(one) for name, one in arguments.items() if isinstance(one, OnHost)}
    try:
        results = function(**arguments | made, **options)
    except refusal as error:
        return str(error)
    return [
        [tensors.dtype_name(one.dtype), list(one.shape), next(iter(one.ravel().tolist()), None)]
        for one in (results if isinstance(results, tuple) else [results])
    ]


@pytest.mark.parametrize(("name", "arguments", "expected"), CALLS, ids=IDS)
def test_the_runtime(name, arguments, expected):
    want = outcome_for(name, expected, "a NumPy array, a torch tensor or a device array")
    assert outcome(load_text(SPEC)[name], arguments, deg.ArgumentError, backend="reference") == want


@pytest.mark.parametrize(("name", "arguments", "expected"), CALLS, ids=IDS)
def test_a_generated_module(functions, name, arguments, expected):
    assert outcome(functions[name], arguments, ValueError) == outcome_for(name, expected, "a torch tensor")


def test_an_absent_tensor_of_no_known_size_needs_a_variant_without_it(tmp_path):
    spec, ids = tmp_path / "look_up.deg", torch.tensor([0, 1000], device=DEVICE)
    spec.write_text(
        "@kernel(batch=S, dynamic=[V])\n@case(S=2, V=3)\n"
        "def look_up(ids: i32[S], table: f32[V] = 7, *, y: out(f32[S])):\n    y[s] = table[ids[s]]\n"
    )
    with pytest.raises(ValueError, match=r"no argument settles V, .* pass `table` as a tensor"):
        generated(tmp_path / "cases", spec)["look_up"](ids)
    with deg.trace(tmp_path / "calls.json"):
        deg.load(spec).look_up(ids, backend="reference")
    assert generated(tmp_path / "traced", spec, "--from", tmp_path / "calls.json")["look_up"](ids).tolist() == [7, 7]


def test_a_generated_library_kernel_refuses_what_the_runtime_does(tmp_path):
    q, k = torch.ones(1, 3, 4, 64, device=DEVICE), torch.ones(1, 3, 2, 64, device=DEVICE)
    attention = generated(tmp_path, SPECS, "-k", "attention", "--set", "T=f32")["attention"]
    assert attention(q, k, k, causal=True).shape == q.shape
    for function, refusal in ((attention, ValueError), (deg.ops.attention, deg.ArgumentError)):
        with pytest.raises(refusal, match="attention: `causal` should be True or False, but is 7"):
            function(q, k, k, causal=7)


def test_a_long_chain_of_shared_constants_takes_linear_space(tmp_path):
    sizes = []
    for count in (15, 150):
        (spec := tmp_path / f"chain{count}.deg").write_text(chained_spec(count))
        want, x = [chained_length(count, 5)] * chained_length(count, 5), torch.ones(5, device=DEVICE)
        assert deg.load(spec).chain(x, backend="reference").tolist() == want
        assert generated(tmp_path / str(count), spec, "--explain")["chain"](x).tolist() == want
        sizes.append((tmp_path / str(count) / "triton" / "manifest.json").stat().st_size)
    assert sizes[1] < 12 * sizes[0]


def test_a_generated_module_takes_uint32_as_its_bits(tmp_path):
    advance = generated(tmp_path, SPECS, "-k", "advance")["advance"]
    pos = torch.tensor([2**31 - 1, 2**32 - 1], dtype=torch.uint32, device=DEVICE)
    advance(pos)
    assert pos.tolist() == [2**31, 0]
