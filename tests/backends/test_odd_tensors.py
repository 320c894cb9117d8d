"""Tensors whose values are not simply their memory, and numbers that do not fit a type: right, or refused."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import has_gpu
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import deg

PLACE = "cuda" if has_gpu() else "cpu"
SPECS = """
    @kernel
    def double(x: f32[N], *, y: out(f32[N])):
        y[n] = 2 * x[n]

    @kernel
    def gather(x: f32[B, C], rows: i32[B] = 0, *, y: out(f32[B, C], reuses=x)):
        y[b, c] = x[rows[b], c] + 1
"""


class Tagged(torch.Tensor):
    """A subclass that changes nothing."""


def counting():
    return torch.arange(1.0, 5.0, device=PLACE)


def freed():
    tensor = counting()
    tensor.untyped_storage().resize_(0)
    return tensor


def misaligned():
    array = np.zeros(17, np.uint8)[1:].view(np.float32)
    array[:] = 1, 2, 3, 4
    return array


@pytest.fixture
def double(load, backend):
    """Called often enough on a plain tensor to have prepared the call, and to have a shortcut for it."""
    kernel = load(SPECS).double
    for _ in range(3):
        kernel(counting(), backend=backend)
    return lambda x, **more: kernel(x, **more, backend=backend)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch._neg_view(-counting()),
        lambda: torch.complex(counting(), -counting()).conj().imag,
        lambda: counting().as_subclass(Tagged),
        lambda: torch.nn.Parameter(counting(), requires_grad=False),
        misaligned,
        lambda: np.rec.fromarrays([np.zeros(4, np.uint8), misaligned()]).f1,
    ],
    ids=["negated", "conjugated", "subclass", "parameter", "misaligned", "field"],
)
def test_it_is_read_and_written_as_its_values(double, make):
    for _ in range(3):
        assert double(make()).tolist() == [2, 4, 6, 8]
        assert double(counting()).tolist() == [2, 4, 6, 8]
        assert double(counting(), y=make()).tolist() == [2, 4, 6, 8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FakeTensorMode().from_tensor(counting()), "FakeTensor"),
        (lambda: TwoTensor(counting(), counting()), "TwoTensor"),
        (lambda: torch.nn.UninitializedParameter(requires_grad=False), "UninitializedParameter"),
        (lambda: torch._to_functional_tensor(counting()), "hold data"),
        (lambda: torch._efficientzerotensor(4, device=PLACE), "hold data"),
        (freed, "only 0 bytes"),
        (lambda: torch.nested.nested_tensor([counting(), counting()[1:]]), "nested"),
        (lambda: torch.quantize_per_tensor(counting().cpu(), 1, 0, torch.qint8), "quantised"),
        (lambda: counting().to(torch.complex64).conj(), "complex64"),
    ],
    ids=["fake", "wrapper", "lazy", "functional", "zero", "freed", "nested", "quantised", "complex"],
)
def test_it_is_refused(double, backend, make, message):
    for use in (double, lambda y: double(counting(), y=y), lambda x: deg.device(backend).array(x, "f32")):
        with pytest.raises(deg.ArgumentError, match=message):
            use(make())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_a_call_under_a_transform_is_refused(double, transform):
    with pytest.raises(deg.ArgumentError, match="hold data"):
        transform(double)(counting()[None] if transform is torch.vmap else counting())


def test_an_array_takes_any_byte_order_and_narrow_floats(backend):
    device = deg.device(backend)
    array = device.array(np.array([1, 2], ">f4"))
    assert (array.dtype, array.numpy().tolist()) == ("f32", [1, 2])
    array.write(np.array([3, 4], ">f4"))
    assert array.numpy().tolist() == [3, 4]
    assert device.array(torch.tensor([1.5]).to(torch.float8_e4m3fn), "f32").numpy().tolist() == [1.5]


@pytest.mark.parametrize(
    "source", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", ">i8", "u8", "f2", "f4", "f8", "bfloat16"]
)
@pytest.mark.parametrize(("dtype", "low", "high"), [("u8", 0, 255), ("i8", -128, 127), ("i32", -(2**31), 2**31 - 1)])
def test_a_conversion_to_integers_saturates(source, dtype, low, high):
    if np.dtype(source).kind in "iu":
        data = np.array([np.iinfo(source).min, np.iinfo(source).max, 7], source)
    else:
        data = np.array([-np.inf, np.inf, ml_dtypes.finfo(source).max, 300, -2.5, 7.75], source)
    want = [int(min(max(value, low), high)) for value in data.tolist()]
    if (source, dtype) == ("u4", "i32"):  # the exception: uint32 keeps its bits
        want = [0, -1, 7]
    assert deg.device("reference").array(data, dtype).numpy().tolist() == want


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (np.float32([np.nan]), "i32", "has NaN"),
        ([300], "u8", "from 0 to 255"),
        ([np.uint64(300)], "i8", "from -128 to 127"),
        ([2**70], "i32", "list of numbers"),
        ([torch.ones((), requires_grad=True)], "f32", "holds tensors"),
        (np.array(["1"]), "i32", "real numbers"),
        (np.array([1j]), "f32", "real numbers"),
    ],
)
def test_a_conversion_with_no_right_answer_is_refused(data, dtype, message):
    with pytest.raises(deg.ArgumentError, match=message):
        deg.device("reference").array(data, dtype)


def test_an_absent_index_of_rows_reads_the_rows_on_entry(backend, load):
    x = np.zeros((600, 64), np.float32)
    np.testing.assert_array_equal(load(SPECS).gather(x, y=x, backend=backend), 1)
