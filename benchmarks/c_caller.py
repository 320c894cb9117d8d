"""Calls a build's C host through ctypes, on the Python runtime's own Vulkan device and arrays."""

import ctypes
import json
import subprocess
from collections.abc import Callable, Iterable, Mapping
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import vulkan as vk
from vulkan import ffi

import deg
from deg.compiler.dtypes import NAMED_TYPES
from deg.runtime.drivers.pool import block_of
from deg.runtime.drivers.vulkan.commands import Commands


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Range = _struct(buffer=c_uint64, offset=c_uint64, size=c_uint64)
_Tensor = _struct(memory=_Range, dtype=c_int32, rank=c_uint32, shape=c_int64 * 8, format=c_char_p)
_Real, _Int = _struct(given=c_int32, value=c_double), _struct(given=c_int32, value=c_int64)


def _handle(handle: Any) -> c_void_p:
    return c_void_p(int(ffi.cast("uintptr_t", handle)))


def _range(memory: Any, offset: int = 0) -> Any:
    block = block_of(memory)
    return _Range(block.buffer.number, block.offset + offset, memory.size - offset)


def _argument(parameter: dict[str, Any], value: Any) -> Any:
    if parameter["kind"] == "dtype":
        return c_int32(NAMED_TYPES.index(value) + 1 if value else 0)
    if parameter["kind"] == "scalar":
        return (_Real if parameter["type"] == "f32" else _Int)(value is not None, value or 0)
    if value is None:
        return _Tensor()
    if isinstance(value, deg.Packed):
        return _Tensor(_range(value.data.memory), 0, len(value.shape), value.shape, value.format.name.encode())
    return _Tensor(_range(value.memory, value.offset), NAMED_TYPES.index(value.dtype) + 1, value.ndim, value.shape)


class CHost:
    """It needs a C compiler and Vulkan's headers; CPATH can say where those are."""

    def __init__(self, folder: Path, device: Any) -> None:
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", "deg.c", "-o", "deg.so", "-lm"], cwd=folder, check=True)
        ctypes.CDLL("libvulkan.so.1", ctypes.RTLD_GLOBAL)
        self.library, self.driver = ctypes.CDLL(str(folder / "deg.so")), device.driver
        self.library.deg_scratch_needed.restype = c_uint64
        self.kernels = json.loads((folder / "manifest.json").read_text())["kernels"]
        self.context, self.recorder, own = c_void_p(), c_void_p(), self.driver.device
        handles = map(_handle, (own.adapter.instance.handle, own.adapter.handle, own.handle))
        self._call("deg_create", *handles, c_uint64(), byref(self.context))
        self._call("deg_create_recorder", self.context, byref(self.recorder))
        self.commands = Commands(own, 1)

    def record(self, name: str, calls: Iterable[Mapping[str, Any]]) -> Callable[[], None]:
        """A function that submits these calls. It is good until the next `record`."""
        entry, structs = self.kernels[name], []
        for call in calls:
            fields = {f"f{at}": _argument(one, call.get(one["name"])) for at, one in enumerate(entry["parameters"])}
            structs.append(_struct(**{key: type(one) for key, one in fields.items()})(**fields))

        def make_calls(commands: c_void_p, scratch: Any) -> None:
            self._call("deg_begin", self.recorder, commands, scratch)
            for one in structs:
                self._call(entry["function"], self.recorder, byref(one))

        self.driver.synchronize()
        make_calls(c_void_p(), _Range())
        self.scratch = self.driver.allocate(self.library.deg_scratch_needed(self.recorder))
        self.commands.begin(vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        make_calls(_handle(self.commands.submission.pCommandBuffers[0]), _range(self.scratch))
        self.commands.end()
        return self._submit

    def close(self) -> None:
        self.driver.synchronize()
        self.commands.destroy()
        self.library.deg_destroy_recorder(self.recorder)
        self.library.deg_destroy(self.context)

    def _submit(self) -> None:
        with self.driver.guard:
            self.driver.flush()
            self.driver.send(self.commands, self)

    def _call(self, function: str, *arguments: Any) -> None:
        if getattr(self.library, function)(*arguments, error := ctypes.create_string_buffer(1024)):
            raise deg.BackendError(error.value.decode(errors="replace"))
