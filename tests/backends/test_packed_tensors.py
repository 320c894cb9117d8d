"""`deg.packed`: the bytes that it takes, where its result can go, and what is refused."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from packed_samples import format_of, random_blocks, sample
from support import has_gpu

import deg

PLACE = "cuda" if has_gpu() else "cpu"
KERNELS = """
    @kernel
    def f(w: W[N, K], n: i32[N] = 0, by: f32 = 1, *, y: out(f32[N, K])):
        y[r, k] = by * w[r, k] + n[r]

    @kernel
    def update(s: inout(f32[N, K])):
        s[r, k] = 2 * s[r, k]
"""


def read_only(data):
    return np.frombuffer(b"." + data.tobytes(), np.uint8, offset=1).reshape(data.shape)


FORMS = {
    "read-only and unaligned": read_only,
    "by columns": np.asfortranarray,
    "backwards": lambda data: data[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "torch": lambda data: torch.tensor(data, device=PLACE),
    "torch, with gaps": lambda data: torch.tensor(data.repeat(2, -1), device=PLACE)[..., 1::2],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["q6_k", "palette"], ids=["in planes", "as it came"])
def test_bytes_in_any_layout(name, form, load):
    data, want = random_blocks(name, 2, 3, 512)
    given = FORMS[form](data)
    got = load(KERNELS).f(deg.packed(given, format_of(name))[1])
    assert type(got) is type(given)
    assert_array_equal(torch.as_tensor(got).cpu(), want[1])


@pytest.mark.parametrize(("name", "width"), [("q4_k", 512), ("q5_0", 544), ("palette", 128)])
def test_a_device_lays_its_own_arrays_out_as_the_host_does(name, width, backend):
    data, device = random_blocks(name, 2, 3, width)[0], deg.device(backend)
    for key in (np.s_[:], np.s_[1], np.s_[:, ::2], np.s_[:0]):
        got, want = (deg.packed(one[key], format_of(name)) for one in (device.array(data), data))
        assert (got.device, got.packing) == (device, want.packing)
        assert_array_equal(got.data.numpy(), want.data, strict=True)
    with pytest.raises(deg.ArgumentError, match="not whole blocks"):
        deg.packed(device.array(data[..., 1:]), format_of(name))


@pytest.mark.parametrize("name", ["q8_0", "palette"])
def test_it_has_its_own_copy(name, load):
    data, want = random_blocks(name, 2, 128)
    w = deg.packed(data, format_of(name))
    data[:] = 0
    assert_array_equal(load(KERNELS).f(w), want)


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_no_rows_and_no_columns(make, backend):
    for rows, blocks in ((0, 4), (3, 0)):
        w = deg.packed(make(np.zeros((rows, 18 * blocks), np.uint8)), "Q4_0")
        assert (w.shape, w.nbytes) == ((rows, 32 * blocks), 0)
        x = np.ones((2, 32 * blocks), np.float32)
        assert_array_equal(deg.ops.linear(x, w, backend=backend), np.zeros((2, rows)))
        assert_array_equal(deg.ops.linear(x, w.to(deg.device(backend))).numpy(), np.zeros((2, rows)))


def test_a_graph_reads_packed_arrays_and_keeps_them_alive(backend):
    device, (w, values) = deg.device(backend), sample("q4_0", 2, 8, 128)
    ids = device.array([0, 0])
    with device.record() as graph:
        both = device.array(w)
        y = deg.ops.linear(deg.ops.embedding(both[0], ids), both[1])
        with pytest.raises(deg.ArgumentError, match="`table` should be on the device while recording"):
            deg.ops.embedding(w[0], ids)
    del both
    for chosen in ([7, 2], [1, 5]):
        ids.write(chosen)
        graph.replay()
        assert_allclose(y.numpy(), values[0, chosen] @ values[1].T, atol=1e-5)


def test_it_moves_between_devices(load):
    w, want = sample("q4_0", 3, 128)
    assert w.device == "cpu"
    for place in (PLACE, deg.device("vulkan"), deg.device("webgpu"), torch.device("cpu")):
        w = w.to(place)
        assert w.device == place or w.device.type == place
        got = load(KERNELS).f(w)
        assert_array_equal(got.cpu() if torch.is_tensor(got) else got, want)


def test_calls_of_one_shape_keep_their_formats_apart(load):
    """Both store 18 words a row, as the dense tensor does. Repeats take the prepared call, or its shortcut."""
    cases = [(w.to(PLACE), want) for w, want in (sample(name, 3, 128) for name in ("q4_0", "iq4_nl"))]
    cases.append((torch.ones(cases[0][0].data.shape, device=PLACE), 1))
    for w, want in cases * 4:
        assert_array_equal(load(KERNELS).f(w, backend="triton").cpu(), want)


def on(backend, value):
    return deg.device(backend).array(value)


BYTES = np.zeros((3, 36), np.uint8)
SLICE = "only the leading axes of a packed tensor can be sliced, and this reaches the last of q4_0"
MISTAKES = [
    (lambda k, w: deg.packed(BYTES[:, 1:], "q4_0"),
     "a row of 35 bytes is not whole blocks of q4_0, which take 18 bytes for 32 values: 17 bytes are left over"),
    (lambda k, w: deg.packed(BYTES, "q4k"), "'q4k' is not a format. Did you mean `q4_k`?"),
    (lambda k, w: deg.packed(BYTES, "awq"), "'awq' is not a format. The library has q4_0, q4_1, "),
    (lambda k, w: deg.packed(BYTES, k.f), "<deg kernel f> is not a format."),
    (lambda k, w: deg.packed(BYTES.view("f2"), "q4_0"), "should be u8[..., bytes a row], but are f16[3, 18]"),
    (lambda k, w: deg.packed(bytes(36), "q4_0"), "should be an array or a tensor, not a bytes"),
    (lambda k, w: deg.packed(torch.zeros(3, 36, device="meta"), "q4_0"), "is on the meta device"),
    (lambda k, w: k.f(w, y=w), "f: `y` is written, and a packed tensor is read-only floats, but it is q4_0[3, 64]"),
    (lambda k, w: k.update(w), "`s` is written, and a packed tensor is read-only floats, but it is q4_0[3, 64]"),
    (lambda k, w: k.f(w, w[0]), "f: `n` should be i32[N], and a packed tensor is read-only floats, but it is q4_0[64]"),
    (lambda k, w: k.f(w, by=w), "f: `by` should be a number, but is "),
    (lambda k, w: deg.ops.linear(np.ones((2, 36), "f4"), w), "[N, K] = [3, 36] (K from `x`), but has [3, 64]"),
    (lambda k, w: w[:, :32], f"{SLICE}[3, 64]"),
    (lambda k, w: w[..., 0], f"{SLICE}[3, 64]"),
    (lambda k, w: w[..., None], f"{SLICE}[3, 64]"),
    (lambda k, w: w[0][:32], f"{SLICE}[64]"),
    (lambda k, w: w[np.ones(w.data.shape, bool)], f"{SLICE}[3, 64]"),
    (lambda k, w: w.to(torch.float16), "`.to` takes a device, but was given torch.float16"),
    (lambda k, w: deg.device("reference").array(w, "f16"), "keeps its format, q4_0, so it takes no type"),
    (lambda k, w: k.f(on("vulkan", w), backend="webgpu"), "f: `w` should be on <deg.Device webgpu"),
    (lambda k, w: k.f(on("vulkan", w), on("webgpu", [1, 2, 3])), "f: `n` should be on <deg.Device vulkan"),
]  # fmt: skip


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named(mistake, message, load):
    with pytest.raises(deg.ArgumentError) as caught:
        mistake(load(KERNELS), deg.packed(BYTES, "q4_0"))
    assert message in str(caught.value)


@pytest.mark.gpu
def test_a_tensor_on_a_gpu_is_packed_there_and_read_in_torchs_cuda_graphs():
    data, values = random_blocks("q4_k", 4096, 4096)
    w, x = deg.packed(torch.tensor(data, device="cuda"), "q4_k"), torch.ones(2, 4096, device="cuda").half()
    assert_array_equal(w.data.cpu(), deg.packed(data, "q4_k").data)
    want = deg.ops.linear(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = deg.ops.linear(x, w)
    graph.replay()
    assert torch.equal(y, want)
    assert_allclose(y[0].float().cpu(), values.sum(1), rtol=1e-2, atol=1)
