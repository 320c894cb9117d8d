"""Generated Triton modules, run on the GPU or else in Triton's interpreter."""

import math

import numpy as np
import pytest
import torch
from generated_modules import generated
from host_samples import host_samples
from support import SPECS, has_gpu, library

import deg
from deg.checking import Trial

DEVICE = "cuda" if has_gpu() else "cpu"

OWN = '''
@kernel(batch=R)
@case(R=2, C=4, T=f32)
@case(R=2, C=6, T=f16, W=f16)
def affine(x: T[*R, C], w: W[C] = 2, shift: f32 = C / 4, *, y: out(T[*R, C], reuses=x), top: out(f32[*R]) = None):
    """Quotes " and \\\\ stay \\"\\"\\" text.

    So do {{ braces }}."""
    assert shift < 100
    y[r, c] = x[r, c] * w[c] + shift
    top[r] = max(x[r, c] for c in C)

@kernel(batch=B, dynamic=[L])
@case(B=2, L=3)
def torch(tl: f32[B, L], größe: i32[B + 1], *, v: out(f32[B, L])):
    s: state(f32[B])
    for t in L:
        s[b] = s[B - 1 - b] + tl[b, t] * größe[b + 1]
        v[b, t] = s[b]
'''


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    return generated(tmp_path_factory.mktemp("library"), SPECS, "--set", "T=f32")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own.deg").write_text(OWN, encoding="utf-8")
    return generated(folder, folder / "own.deg")


def counting(*shape, dtype=torch.float32):
    return torch.arange(math.prod(shape), dtype=dtype, device=DEVICE).reshape(shape)


@pytest.mark.parametrize("name", library())
def test_a_library_kernel_matches_the_reference(functions, name):
    spec = library()[name]
    trial = Trial(deg.Kernel(spec), spec, spec.cases[0])
    arrays = {one: trial.arguments[one] for one in trial.program.tensors}  # torch takes NumPy's fp8 only as bytes
    held = {one: torch.tensor(array.view(np.uint8), device=DEVICE) for one, array in arrays.items()}
    tensors = {one: held[one].view(getattr(torch, array.dtype.name)) for one, array in arrays.items()}
    functions[name](**trial.arguments | tensors)
    trial.error_of({one: held[one].cpu().numpy().view(arrays[one].dtype) for one in trial.expected})


def test_defaults_optional_tensors_and_views(own):
    affine = own["affine"]
    assert " ".join(affine.__doc__.split()) == 'Quotes " and \\ stay """ text. So do {{ braces }}.'
    y, top = affine(counting(2, 1, 4), top=True)
    assert torch.equal(y, 2 * counting(2, 1, 4) + 1) and top.tolist() == [[3], [7]]
    assert affine(counting(6, dtype=torch.float16), shift=0).tolist() == [0, 2, 4, 6, 8, 10]
    assert torch.equal(affine(counting(4, 3).T, counting(5)[1:], 0), counting(4, 3).T * counting(5)[1:])
    assert affine(counting(0, 4)).shape == (0, 4)


@pytest.mark.parametrize(
    ("source", "target"), [(np.s_[:4], np.s_[:4]), (np.s_[:4], np.s_[2:6]), (np.s_[:4], np.s_[1::2])]
)
def test_an_output_that_shares_memory_gets_the_out_of_place_result(own, source, target):
    memory, want = counting(8), counting(8)
    want[target] = 2 * want[source] + 1
    x = memory[source]
    own["affine"](x, y=x if source == target else memory[target])
    assert torch.equal(memory, want)


def test_a_plan_with_a_loop_and_scratch_under_awkward_names(own):
    assert own["torch"](counting(2, 3), torch.ones(3, dtype=torch.int64, device=DEVICE)).tolist() == [
        [0, 4, 6],
        [3, 4, 9],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"x": counting(2, 4), "w": counting(5)}, r"`w` should have the shape \[C\] = \[4\]"),
        (lambda: {"x": counting(2, 4), "y": counting(2, 4).half()}, "`y` should be f32, like `x`, but is f16"),
        (lambda: {"x": counting(4).int()}, "`x` should be f32, f16, bf16, e4m3 or e5m2"),
        (lambda: {"x": [1.0]}, "`x` should be a torch tensor"),
        (lambda: {"x": counting(4), "shift": "1"}, "`shift` should be a number"),
        (lambda: {"x": counting(4), "shift": 100}, "it needs `shift < 100`"),
        (lambda: {"x": counting(5)}, "deg-compile .* --add -k affine --set C=5 --set T=f32"),
    ],
)
def test_a_bad_argument_is_named(own, arguments, message):
    with pytest.raises(ValueError, match=message):
        own["affine"](**arguments())


def test_every_operation_means_what_it_does_on_the_host(own):
    trees, values, want = zip(*host_samples(), strict=True)
    names = own["affine"].__globals__
    evaluate, operations = names["deg_evaluate"], names["_Call"].operations
    got = [float(evaluate(tree, known, operations)) for tree, known in zip(trees, values, strict=True)]
    np.testing.assert_allclose(got, want, rtol=1e-12)


@pytest.mark.parametrize("name", ["re", "types"])
def test_a_kernel_keeps_a_name_that_its_module_also_imports(name, tmp_path):
    text = f"@kernel(batch=R)\n@case(R=2)\ndef {name}(x: f32[R], *, y: out(f32[R])):\n    y[r] = x[r] + 1\n"
    (tmp_path / "own.deg").write_text(text, encoding="utf-8")
    function = generated(tmp_path, tmp_path / "own.deg")[name]
    assert function.__name__ == name
    assert function(counting(2)).tolist() == [1, 2]
