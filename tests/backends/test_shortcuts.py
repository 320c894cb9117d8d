"""A repeated call on torch's tensors takes a shortcut, which must decline every call that differs from its own."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import has_gpu

import deg

PLACE = "cuda" if has_gpu() else "cpu"
SPECS = """
    @kernel(batch=R)
    def flip(x: T[*R, C], by: f32 = 1, *, y: out(T[*R, C]), top: out(f32[*R]) = None):
        y[r, c] = x[r, C - 1 - c] * by
        top[r] = max(x[r, c] for c in C)

    @kernel(dynamic=[R])
    def shift(x: inout(f32[R, C])):
        x[r, c] = x[r - 1, c]
"""


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setenv("DEG_BACKEND", "triton")


@pytest.fixture
def kernels(load):
    library = load(SPECS)
    return {name: deg.Kernel(library[name].spec) for name in library}


def counting(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1, device=PLACE).reshape(shape)


def by_shortcut(kernel, *args, **kwargs):
    """The result of the third of three calls, which may not come the general way."""
    for _ in range(2):
        kernel(*args, **kwargs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel.dispatcher, "call_the_general_way", None)
        return kernel(*args, **kwargs)


def test_a_shortcut_returns_what_the_call_does(kernels):
    flip, x = kernels["flip"], counting(3, 8)
    assert torch.equal(by_shortcut(flip, x, 2), 2 * x.flip(1))
    y, top = by_shortcut(flip, by=-1.0, x=x, top=True)
    assert torch.equal(y, -x.flip(1))
    assert top.tolist() == [8, 16, 24]
    assert by_shortcut(flip, x + 1, y=y) is y
    assert torch.equal(y, x.flip(1) + 1)
    assert by_shortcut(flip, x[:0]).shape == (0, 8)


def test_a_shortcut_runs_several_passes_over_scratch(kernels):
    x = counting(5, 2)
    assert by_shortcut(kernels["shift"], x) is None
    assert x.tolist() == [[0, 0], [0, 0], [0, 0], [1, 2], [3, 4]]


@pytest.mark.parametrize(
    "other",
    [
        lambda: counting(4, 8) + 100,
        lambda: counting(2, 16),
        lambda: counting(2, 2, 8),
        lambda: counting(8, 4).T,
        lambda: counting(4, 16)[:, :8],
        lambda: counting(33)[1:].view(4, 8),
        lambda: counting(4, 8).half(),
        lambda: counting(4, 8).cpu(),
    ],
    ids=["values", "shape", "rank", "transposed", "strides", "address", "type", "device"],
)
def test_another_tensor_of_the_same_size_gets_its_own_result(kernels, other):
    by_shortcut(kernels["flip"], counting(4, 8))
    x = other()
    for _ in range(3):
        torch.testing.assert_close(kernels["flip"](x), x.flip(-1), rtol=0, atol=0)


def test_a_scalar_is_never_stale(kernels):
    flip, x = kernels["flip"], torch.ones(8, device=PLACE)
    for by in (1, 2, 2.5, 0.0, -0.0, 1):
        assert str(by_shortcut(flip, x, by)[0].item()) == str(float(by))
    for wrong in (True, x):
        with pytest.raises(deg.ArgumentError):
            flip(x, wrong)
    with pytest.raises(deg.ArgumentError):
        flip(1, x)


def test_each_overlap_gets_the_out_of_place_result(kernels):
    for start in (64, 0, 8, 32, 0, 64):
        for _ in range(3):
            memory, want = counting(128), counting(128)
            kernels["flip"](memory[:64].view(8, 8), y=memory[start : start + 64].view(8, 8))
            want[start : start + 64] = want[:64].view(8, 8).flip(1).flatten()
            assert torch.equal(memory, want)


def test_autograd_still_sees_a_call_that_was_repeated_without_it(kernels):
    flip, x = kernels["flip"], counting(3, 8).requires_grad_()
    by_shortcut(flip, x.detach())
    with torch.no_grad():
        for _ in range(64):
            assert not flip(x).requires_grad
        assert not by_shortcut(flip, x).requires_grad
    assert flip(x).requires_grad


def test_recording_tracing_and_the_choice_of_backend_still_hold(kernels, tmp_path, monkeypatch):
    flip, x, y = kernels["flip"], counting(3, 8), counting(3, 8)
    by_shortcut(flip, x, y=y).zero_()
    with deg.device("triton").record() as graph:
        flip(x, y=y)
    assert not y.any()
    graph.replay()
    assert torch.equal(y, x.flip(1))
    with deg.trace(tmp_path / "calls.json"):
        flip(x, y=y)
    assert len(json.loads((tmp_path / "calls.json").read_text())["calls"]) == 1
    with pytest.raises(deg.Error, match="nowhere"):
        flip(x, y=y, backend="nowhere")
    monkeypatch.setenv("DEG_BACKEND", "nowhere")
    with pytest.raises(deg.Error, match="nowhere"):
        flip(x, y=y)


def test_threads_do_not_mix_their_tensors(kernels):
    def work(seed):
        x = counting(3, 8) + seed
        return torch.equal(kernels["flip"](x), x.flip(1))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4000 if has_gpu() else 200)))


def test_a_kernel_can_be_pickled(kernels):
    copy, x = pickle.loads(pickle.dumps(kernels["flip"])), counting(3, 8)
    assert copy.spec.name == "flip"
    assert torch.equal(by_shortcut(copy, x), x.flip(1))
