"""From arguments to a dispatch: layouts, shared memory, the choice of a device, and the calls that are kept warm."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support import BF16, F16, F32, has_gpu, library, load_text

import deg
from deg.runtime import binding, dispatch, plans

SMALL = """
    @kernel(batch=R)
    def flip(x: T[*R, C], by: f32 = 1, *, y: out(T[*R, C])):
        y[r, c] = x[r, C - 1 - c] * by

    @kernel(batch=R)
    def swap(a: inout(T[R, C]), b: inout(T[R, C])):
        a[r, c] = b[r, c]
        b[r, c] = a[r, c]

    @kernel(batch=B, dynamic=[N])
    def fork(state: f32[N, C], parent: i32[B], *, new: out(f32[B, C], reuses=state)):
        new[b, c] = state[parent[b], c] + 1

    @kernel(batch=B, dynamic=[N])
    def bump(state: f32[N, C], slot: i32[B], *, new: out(f32[N, C], reuses=state)):
        new[n, c] = state[n, c]
        new[slot[b], c] = state[slot[b], c] + 1

    @kernel(dynamic=[R])
    def shift(x: inout(f32[R, C])):
        x[r, c] = x[r - 1, c]
"""


@pytest.fixture
def device(backend):
    return deg.device(backend)


@pytest.fixture
def small():
    return load_text(SMALL)


@pytest.fixture(params=["numpy", "torch", "array"])
def kind(request, device):
    """Functions to and from a kind of tensor. torch's are on the GPU where the backend can use that."""
    place = "cuda" if device.name == "triton" and has_gpu() else "cpu"
    return {
        "numpy": (np.copy, np.asarray),
        "torch": (lambda data: torch.tensor(data, device=place), lambda tensor: tensor.cpu().numpy()),
        "array": (device.array, deg.Array.numpy),
    }[request.param]


def counting(*shape, dtype=F32):
    return (np.arange(np.prod(shape)) + 1).reshape(shape).astype(dtype)


VIEWS = {
    "dense": lambda a: a.reshape(-1)[:48].reshape(2, 3, 8),
    "outer strides": lambda a: a[:2, :, 8:16][:, ::2],
    "axes that do not merge": lambda a: a[:2, :3, :8],
    "one element in": lambda a: a.reshape(-1)[1:49].reshape(2, 3, 8),
    "odd strides": lambda a: a.reshape(-1)[:54].reshape(2, 3, 9)[..., :8],
    "inner stride": lambda a: a[:2, :3, ::2],
}


def test_any_layout_is_read_and_written_as_a_dense_copy_would_be(device, kind, small):
    there, back = kind
    for name, view in VIEWS.items():
        x, want = counting(3, 6, 16, dtype=F16), np.full((3, 6, 16), -1, F16)
        given, out = there(x), there(want)
        view(want)[...] = view(x)[..., ::-1]
        for _ in range(2):
            small.flip(view(given), y=view(out), backend=device)
            assert_array_equal(back(out), want, name)


def test_an_output_over_its_input_gets_the_out_of_place_result_even_when_the_shapes_are_warm(device, kind, small):
    there, back = kind
    for start in (64, 0, 8, 32, 0):
        want = counting(128)
        memory = there(want)
        small.flip(memory[:64].reshape(8, 8), y=memory[start : start + 64].reshape(8, 8), backend=device)
        want[start : start + 64] = want[:64].reshape(8, 8)[:, ::-1].flatten()
        assert_array_equal(back(memory), want)


@pytest.mark.parametrize("shape", [(4, 3, 8), (1, 3, 256)], ids=["interleaved", "far apart"])
def test_disjoint_views_of_one_buffer_are_updated_in_place(device, kind, small, shape):
    there, back = kind
    data = counting(*shape)
    fused = there(data)
    small.swap(there(data)[:, 0], there(data)[:, 1], backend=device)
    small.swap(fused[:, 0], fused[:, 1], backend=device)
    small.flip(fused[:, 0], y=fused[:, 2], backend=device)
    assert_array_equal(back(fused), np.stack([data[:, 1], data[:, 0], data[:, 1, ::-1]], axis=1))
    with pytest.raises(deg.ArgumentError, match="should not overlap"):
        small.swap(fused[:, 0], fused[:, 0], backend=device)


def test_an_index_on_the_host_may_not_send_a_row_to_anothers_reused_storage(device, small):
    state = device.array(counting(3, 4))
    with pytest.raises(deg.ArgumentError, match=r"`parent` should be the identity, but parent\[1\] is 0"):
        small.fork(state, [0, 0, 2], new=state)
    assert small.fork(state, [0, -1, 2], new=state) is state
    small.bump(state, [2], new=state)
    assert_array_equal(state.numpy(), [[2, 3, 4, 5], [1, 1, 1, 1], [11, 12, 13, 14]])


def test_int64_saturates_and_is_written_back(device, kind):
    there, back = kind
    ids = there(np.array([1, 2**32, 2 - 2**32]))
    assert back(deg.ops.embedding(there(counting(3, 1)), ids, backend=device)).tolist() == [[2], [0], [0]]
    deg.ops.advance(ids[:1], -3, backend=device)
    assert back(ids)[0] == -2


def test_empty_tensors(device, kind):
    there, back = kind
    nothing, bias = there(counting(3, 0)), counting(3)
    assert back(deg.ops.rms_norm(there(counting(0, 8)), backend=device)).shape == (0, 8)
    assert_array_equal(back(deg.ops.linear(nothing[:2], nothing, there(bias), backend=device)), [bias, bias])
    assert not back(deg.ops.embedding(there(counting(0, 4)), [0], backend=device)).any()


def test_host_tensors_of_unusual_make(device, small):
    row = counting(1, 8)[::-1]  # dense to NumPy, though it has a negative stride
    assert_array_equal(small.flip(row, backend=device), row[:, ::-1])
    with torch.inference_mode():
        made_for_inference = torch.zeros(8, 2)
    small.flip(torch.ones(2, 8), y=made_for_inference.T, backend=device)
    assert made_for_inference.all()


def test_results_are_of_the_kind_of_the_arguments(device, small):
    x = counting(2, 8, dtype=BF16)
    assert_array_equal(small.flip(x, backend=device.name), x[:, ::-1], strict=True)
    tensor = torch.arange(16, dtype=torch.bfloat16).reshape(2, 8)
    assert torch.equal(small.flip(tensor, backend=device.name), tensor.flip(1))
    assert small.flip(tensor.T, backend=device.name).dtype == torch.bfloat16
    mixed = deg.ops.embedding(device.array(x), np.array([1]))
    assert (mixed.device, mixed.dtype, mixed.shape) == (device, "bf16", (1, 8))


def test_a_scalar_is_never_stale_and_never_recompiles(device, small):
    x = device.array(np.ones(8, F32))
    small.flip(x)
    compiled = plans.plan_of.cache_info().misses
    for by in (2, 2.5, 0.0, -0.0, 1, 16, 1e39, np.float32(3)):
        with np.errstate(over="ignore"):
            assert small.flip(x, by).numpy()[:1].tobytes() == np.float32(by).tobytes()
    with pytest.raises(deg.ArgumentError):
        small.flip(x, True)
    assert plans.plan_of.cache_info().misses == compiled


def test_a_warm_call_is_not_bound_again(device, small, monkeypatch):
    small.flip(device.zeros((3, 8)))
    monkeypatch.delattr(binding, "bind")
    assert_array_equal(small.flip(device.array(counting(3, 8))).numpy(), counting(3, 8)[:, ::-1])


def test_threads_share_kernels_and_devices(device):
    flip = deg.Kernel(load_text(SMALL).flip.spec)

    def work(seed):
        x = counting(1 + seed % 5, 8) + seed
        return np.array_equal(flip(device.array(x), seed % 3).numpy(), x[:, ::-1] * (seed % 3))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))


def test_calls_of_ever_new_shapes_leak_nothing(device, small, monkeypatch):
    monkeypatch.setattr(dispatch, "KEPT", 8)
    flip, x = deg.Kernel(small.flip.spec), device.zeros((8, 8))
    count = 100 if device.name == "triton" and device.software else 1000

    def blocks_after(scalars):
        for by in scalars:
            flip(x[: 1 + by % 8], by)
        device.synchronize()
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(range(count))
    assert blocks_after(range(count, 2 * count)) - before < count


def test_a_host_array_too_large_to_copy_is_a_backend_error(small):
    with pytest.raises(deg.BackendError, match="out of memory"):
        small.flip(np.broadcast_to(np.float32(1), (2**30, 2**20)), backend="reference")


def test_a_missing_backend_says_what_to_install_and_is_never_replaced():
    script = """if True:
        import sys
        sys.modules.update(torch=None, vulkan=None, wgpu=None)
        import numpy, deg
        print(deg.devices(), deg.ops.rms_norm(numpy.ones(1, "f"), eps=0))
        for name in ("triton", "vulkan", "webgpu"):
            try:
                deg.ops.rms_norm(numpy.ones(1, "f"), backend=name)
            except deg.BackendError as error:
                print(f"the {name} backend is not available" in str(error), "install" in str(error).lower())
    """
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["['reference'] [1.]", *["True True"] * 3]


def test_arrays_of_two_devices_do_not_mix():
    here, there = deg.device("reference").zeros(4), deg.device("vulkan").zeros(4)
    with pytest.raises(
        deg.ArgumentError, match=r"`w` should be on <deg.Device reference.*like `x`, but is on .*vulkan"
    ):
        deg.ops.rms_norm(here, there)
    with pytest.raises(deg.ArgumentError, match=r"`x` should be on <deg.Device vulkan.*the backend asked for"):
        deg.ops.rms_norm(here, backend="vulkan")


def test_a_software_driver_is_never_the_best():
    names = deg.devices()
    assert sorted(names) == ["reference", "triton", "vulkan", "webgpu"]
    assert deg.device().name == names[0]
    assert all(deg.device(name).software == (place >= names.index("reference")) for place, name in enumerate(names))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(4, device="meta"), "meta device"),
        (torch.eye(4).to_sparse(), "sparse"),
        (torch.ones(4).double(), "f64"),
    ],
    ids=["meta", "sparse", "f64"],
)
def test_a_torch_tensor_that_is_not_plain_data_is_refused(tensor, message):
    with pytest.raises(deg.ArgumentError, match=message):
        deg.Kernel(library()["rms_norm"])(tensor)


def test_arguments_scratch_and_copies_larger_than_a_binding_are_bound_in_pieces(shader_backend, small):
    device = deg.device(shader_backend, adjust=lambda target: replace(target, binding_bytes=1024))
    data = counting(44, 16)
    x = device.array(data)
    small.shift(x[3:])  # it reads a copy of `x`, in scratch
    data[3:] = np.vstack([np.zeros(16), data[3:-1]])
    assert_array_equal(x[::-1, 1::2].numpy(), data[::-1, 1::2])
    with pytest.raises(deg.UnsupportedError, match="bindings"):
        small.shift(device.zeros((4096, 16)))


def test_shaders_name_their_limit_on_a_tensor_before_allocating_it(shader_backend, small):
    huge = np.broadcast_to(np.float16(1), (2**16, 2**15))
    with pytest.raises(deg.UnsupportedError, match=f"`x` spans more than {shader_backend}'s limit of 2,146,435,072"):
        small.flip(huge, backend=shader_backend)


def test_the_calls_of_a_graph_share_their_scratch(shader_backend, small, monkeypatch):
    device, sizes = deg.device(shader_backend), []
    arrays, allocate = [device.array(counting(rows, 4)) for rows in (10, 40, 20)], device.driver.allocate
    monkeypatch.setattr(device.driver, "allocate", lambda size: sizes.append(size) or allocate(size))
    with device.record() as graph:
        for x in arrays:
            small.shift(x)
    graph.replay()
    assert [size for size in sizes if size in (160, 320, 640)] == [640]
    for x in arrays:
        assert_array_equal(x.numpy()[1:], counting(len(x) - 1, 4))
