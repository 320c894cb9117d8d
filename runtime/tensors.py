"""The tensors that callers bring, NumPy's and torch's. torch is never imported here: who has a tensor has done so."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from deg.compiler.dtypes import DTYPES, TENSOR_TYPES
from deg.compiler.errors import ArgumentError
from deg.runtime.layout import Layout

# NumPy and torch agree on these spellings. Each means the first type that has it; packed ones come later.
_NAMES = {dtype.numpy.name: name for name, dtype in reversed(DTYPES.items())}
_EXTENSION = 2  # `isbuiltin` of ml_dtypes' types, which torch cannot exchange with NumPy but as integers


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_dtype(dtype: str) -> Any:
    return getattr(sys.modules["torch"], DTYPES[dtype].numpy.name)


def dtype_name(dtype: Any) -> str:
    """deg's name for a type of NumPy's or torch's. Anything else keeps its own spelling."""
    text = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")
    return _NAMES.get(text, text)


def stored_type(dtype: Any) -> str:
    """The type of a device array that holds such values."""
    name = dtype_name(dtype)
    if row := DTYPES.get(name):
        name = row.computed_in if row.limits and not row.tensor else _NAMES[row.numpy.name]
    if name not in TENSOR_TYPES:
        raise ArgumentError(f"the type of an array should be one of {', '.join(TENSOR_TYPES)}, but is {name}")
    return name


def layout_of(tensor: Any) -> Layout:
    if is_torch(tensor):
        return Layout(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.data_ptr())
    # A field of a packed record steps by no whole count of elements. Rounding away from 0 keeps it clear of itself.
    strides = tuple(-(-step // tensor.itemsize) if step > 0 else step // tensor.itemsize for step in tensor.strides)
    return Layout(dtype_name(tensor.dtype), tensor.shape, strides, tensor.ctypes.data)


def check_readable(tensor: Any, what: str) -> None:
    """Refuses the tensors that are not plain elements in memory."""
    if is_torch(tensor):
        if problem := _oddity(tensor):
            raise ArgumentError(f"{what} should {problem}")
    elif isinstance(tensor, np.ma.MaskedArray):
        raise ArgumentError(f"{what} should be a plain array, but is a masked one; call `.filled()`")


def _oddity(tensor: Any) -> str:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        return f"be a plain tensor, but is a {type(tensor).__name__}, whose values are not simply its memory"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "be a plain strided tensor, but is sparse or nested"
    if tensor.is_meta:
        return "hold data, but is on the meta device"
    if tensor.is_quantized:
        return "be a plain tensor, but is a quantised one; call `.dequantize()` or `.int_repr()`"
    try:
        storage = tensor.untyped_storage()
        stored = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        return "hold data, but has no memory of its own, as under `torch.vmap` and the rest of `torch.func`"
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((extent - 1) * stride for extent, stride in steps)
    if tensor.numel() and stored < (last + 1) * tensor.element_size():
        return f"hold data, but its storage has only {stored:,} bytes"
    return ""


def from_list(values: Any, dtype: str | None, what: str) -> np.ndarray:
    """Nested lists as an array. Without a type, floats become f32 and whole numbers i32."""
    try:
        found = np.array(values)
    except ValueError:
        raise ArgumentError(f"{what} should be a rectangular list, but its rows differ in length") from None
    except (RuntimeError, TypeError):  # torch's, for a tensor that it will not hand to NumPy
        raise ArgumentError(f"{what} should be a list of numbers, but holds tensors") from None
    natural = {"f": "f32", "i": "i32", "u": "i32", "b": "bool"}.get(found.dtype.kind)
    if natural is None:
        raise ArgumentError(f"{what} should be a list of numbers, but holds {found.dtype}")
    dtype = dtype or natural
    limits = (0, 1) if dtype == "bool" else DTYPES[dtype].limits
    if limits and found.size:
        if natural == "f32":
            raise ArgumentError(f"{what} should hold {dtype} values, but is a list of floats")
        if dtype != "i32" and not limits[0] <= found.min() <= found.max() <= limits[1]:
            raise ArgumentError(f"{what} should hold values from {limits[0]} to {limits[1]}, but has others")
    return converted(found, dtype, what)


def converted(array: np.ndarray, dtype: str, what: str) -> np.ndarray:
    """A dense, aligned array of this type. Integers and fp8 saturate, and floats are first rounded towards zero."""
    row = DTYPES[dtype]
    if not np.can_cast(array.dtype, np.longdouble):
        raise ArgumentError(f"{what} should hold real numbers, but holds {array.dtype}")
    keeps_bits = dtype == "i32" and array.dtype == np.uint32  # so that seeds from 2**31 up stay distinct
    if row.limits and not keeps_bits and not np.can_cast(array.dtype, row.numpy):
        if array.dtype.kind not in "iu":
            array = array.astype(np.promote_types(array.dtype, np.float64))  # in which the limits are exact
            if np.isnan(array).any():
                raise ArgumentError(f"{what} should hold {dtype} values, but has NaN")
            array = np.clip(array, *row.limits)
        else:
            own = np.iinfo(array.dtype)
            array = np.clip(array, max(row.limits[0], own.min), min(row.limits[1], own.max))
    if row.largest and array.dtype != row.numpy:
        array = np.clip(array.astype(np.float64), -row.largest, row.largest)
    return np.require(array, row.numpy, ["C", "ALIGNED", "ENSUREARRAY"])


def to_numpy(tensor: Any) -> np.ndarray:
    """Its values, in the host's byte order."""
    if not is_torch(tensor):
        array = np.asarray(tensor)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    tensor, name = tensor.detach().resolve_conj().resolve_neg().cpu(), str(tensor.dtype).removeprefix("torch.")
    # `tensor.numpy()` would forbid resizing its storage for good, and FSDP frees a weight that way.
    if extension := getattr(ml_dtypes, name, None):
        bits = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
        return np.from_dlpack(bits).view(extension)
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        raise ArgumentError(f"a tensor should have a type that NumPy can hold, but is {name}") from None


def to_torch(array: np.ndarray) -> Any:
    """A tensor on the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == _EXTENSION:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def fill(tensor: Any, array: np.ndarray) -> None:
    if is_torch(tensor):
        with sys.modules["torch"].inference_mode():  # in which any tensor can be written, and autograd records nothing
            tensor.copy_(to_torch(array))
    else:
        tensor[...] = array
