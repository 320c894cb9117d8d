"""A WebGPU device, and the objects made on it.

These are calls to wgpu-native's C API, which the `wgpu` package ships. Its Python classes cost about ten microseconds
a dispatch, and offer no way to leave out the bounds checks that deg's shaders already hold.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wgpu.backends.wgpu_native import ffi, lib

from deg.backends.code import Shader
from deg.compiler.errors import BackendError
from deg.compiler.target import Target
from deg.runtime.drivers.adapters import (
    AMD,
    DRIVER_ADVICE,
    GUESSED_CORES,
    INTEL,
    NVIDIA,
    Adjust,
    Kind,
    quiet_listing,
    shader_target,
)
from deg.runtime.drivers.guard import Guard
from deg.runtime.drivers.pool import OutOfMemory

# Flags that the header writes as shifts, which cffi cannot read.
VULKAN, METAL, DIRECT3D12 = 1, 4, 8
DISCARD_LABELS = 4

KINDS = {
    lib.WGPUAdapterType_DiscreteGPU: Kind.DISCRETE,
    lib.WGPUAdapterType_IntegratedGPU: Kind.INTEGRATED,
    lib.WGPUAdapterType_CPU: Kind.SOFTWARE,
}


@dataclass(frozen=True, eq=False)
class Pipeline:
    handle: Any
    layout: Any
    """Of its one bind group."""


@dataclass(frozen=True)
class Adapter:
    handle: Any
    kind: Kind
    name: str
    vendor: int
    subgroup: int


class Device:
    def __init__(self, adjust: Adjust | None) -> None:
        self.guard = Guard("WebGPU")
        with quiet_listing():
            adapter = _best_adapter()
        self.software = adapter.kind == Kind.SOFTWARE
        self.limits = ffi.new("WGPULimits *")
        lib.wgpuAdapterGetLimits(adapter.handle, self.limits)
        own = _target(adapter, self.limits)
        self.target = adjust(own) if adjust else own
        _lower(self.limits, self.target)
        self.handle = self._request(adapter)
        self.queue = lib.wgpuDeviceGetQueue(self.handle)

    def buffer(self, size: int, usage: int) -> Any:
        buffer = lib.wgpuDeviceCreateBuffer(
            self.handle, ffi.new("WGPUBufferDescriptor *", {"usage": usage, "size": size})
        )
        buffer = ffi.gc(buffer, lib.wgpuBufferRelease)
        self.guard.check(f"allocate {size:,} bytes", OutOfMemory)
        return buffer

    def pipeline(self, shader: Shader) -> Pipeline:
        layout = self._bind_group_layout(shader)
        layouts = ffi.new("WGPUBindGroupLayout[]", [layout])
        outer = ffi.new("WGPUPipelineLayoutDescriptor *", {"bindGroupLayoutCount": 1, "bindGroupLayouts": layouts})
        pipeline_layout = ffi.gc(lib.wgpuDeviceCreatePipelineLayout(self.handle, outer), lib.wgpuPipelineLayoutRelease)
        module = self._module(shader)
        entry = ffi.new("char[]", b"main")
        stage = {"module": module, "entryPoint": (entry, 4)}
        descriptor = ffi.new("WGPUComputePipelineDescriptor *", {"layout": pipeline_layout, "compute": stage})
        handle = ffi.gc(lib.wgpuDeviceCreateComputePipeline(self.handle, descriptor), lib.wgpuComputePipelineRelease)
        self.guard.check(f"compile {shader.name}")
        return Pipeline(handle, layout)

    def bind_group(self, pipeline: Pipeline, spans: Sequence[tuple[Any, int, int]]) -> Any:
        """A span is a buffer, an offset and a size."""
        entries = ffi.new(
            "WGPUBindGroupEntry[]",
            [(ffi.NULL, number, buffer, offset, size) for number, (buffer, offset, size) in enumerate(spans)],
        )
        descriptor = ffi.new(
            "WGPUBindGroupDescriptor *", {"layout": pipeline.layout, "entryCount": len(spans), "entries": entries}
        )
        return ffi.gc(lib.wgpuDeviceCreateBindGroup(self.handle, descriptor), lib.wgpuBindGroupRelease)

    def _module(self, shader: Shader) -> Any:
        code = ffi.new("char[]", shader.source.encode())
        chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
        source = ffi.new("WGPUShaderSourceWGSL *", {"chain": chain, "code": (code, len(code) - 1)})
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(source, "chain")})
        # Generated code checks its own bounds and its loops end, so naga need add no check for either.
        module = lib.wgpuDeviceCreateShaderModuleTrusted(self.handle, descriptor, lib.WGPUShaderRuntimeChecks_None)
        return ffi.gc(module, lib.wgpuShaderModuleRelease)

    def _bind_group_layout(self, shader: Shader) -> Any:
        storage = {True: lib.WGPUBufferBindingType_Storage, False: lib.WGPUBufferBindingType_ReadOnlyStorage}
        buffers = [{"type": lib.WGPUBufferBindingType_Uniform, "hasDynamicOffset": True}]
        buffers += [{"type": storage[binding.writable]} for binding in shader.bindings]
        entries = ffi.new(
            "WGPUBindGroupLayoutEntry[]",
            [{"binding": n, "visibility": lib.WGPUShaderStage_Compute, "buffer": b} for n, b in enumerate(buffers)],
        )
        descriptor = ffi.new("WGPUBindGroupLayoutDescriptor *", {"entryCount": len(buffers), "entries": entries})
        return ffi.gc(lib.wgpuDeviceCreateBindGroupLayout(self.handle, descriptor), lib.wgpuBindGroupLayoutRelease)

    def _failed(self, message: str) -> None:
        # A loss that the system's driver reports reaches wgpu-native's callback for errors, not the one for losses.
        (self.guard.fail if "device is lost" in message else self.guard.report)(message)

    def _request(self, adapter: Adapter) -> Any:
        answers = []

        def answered(status: int, device: Any, message: Any, *_: Any) -> None:
            answers.append((status, device, text(message)))

        # The device calls these for as long as it lives.
        self._on_error = ffi.callback("WGPUUncapturedErrorCallback", lambda *args: self._failed(text(args[2])))
        self._on_loss = ffi.callback("WGPUDeviceLostCallback", lambda *args: self.guard.fail(text(args[2])))
        on_answer = ffi.callback("WGPURequestDeviceCallback", answered)
        at_once = lib.WGPUCallbackMode_AllowSpontaneous
        features = ffi.new("WGPUFeatureName[]", [lib.WGPUNativeFeature_Subgroup] if self.target.subgroup else [])
        fields = {
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": self.limits,
            "deviceLostCallbackInfo": {"mode": at_once, "callback": self._on_loss},
            "uncapturedErrorCallbackInfo": {"callback": self._on_error},
        }
        reply = ffi.new("WGPURequestDeviceCallbackInfo *", {"mode": at_once, "callback": on_answer})
        lib.wgpuAdapterRequestDevice(adapter.handle, ffi.new("WGPUDeviceDescriptor *", fields), reply[0])
        [(status, device, message)] = answers
        if status != lib.WGPURequestDeviceStatus_Success:
            raise BackendError(f"WebGPU could not open {adapter.name}: {message}")
        return device


def text(view: Any) -> str:
    return ffi.string(view.data, view.length).decode(errors="replace") if view.data else ""


def _best_adapter() -> Adapter:
    # OpenGL is left out: it is slow to probe, and noisy without a display.
    fields = {
        "chain": {"sType": lib.WGPUSType_InstanceExtras},
        "backends": VULKAN | METAL | DIRECT3D12,
        "flags": DISCARD_LABELS,
    }
    extras = ffi.new("WGPUInstanceExtras *", fields)
    descriptor = ffi.new("WGPUInstanceDescriptor *", {"nextInChain": ffi.addressof(extras, "chain")})
    instance = lib.wgpuCreateInstance(descriptor)
    count = lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL)
    if not count:
        raise BackendError(f"WebGPU found no adapter. {DRIVER_ADVICE}")
    handles = ffi.new("WGPUAdapter[]", count)
    lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    return min(map(_describe, handles), key=lambda adapter: adapter.kind)


def _describe(handle: Any) -> Adapter:
    info = ffi.new("WGPUAdapterInfo *")
    lib.wgpuAdapterGetInfo(handle, info)
    subgroup = _least_subgroup(info) if lib.wgpuAdapterHasFeature(handle, lib.WGPUNativeFeature_Subgroup) else 0
    adapter = Adapter(handle, KINDS.get(info.adapterType, Kind.OTHER), text(info.device), info.vendorID, subgroup)
    lib.wgpuAdapterInfoFreeMembers(info[0])
    return adapter


def _least_subgroup(info: Any) -> int:
    """wgpu-native may leave the size out. Then it is the least that the vendor's GPUs have, or that WebGPU allows."""
    name = text(info.device)
    if info.subgroupMinSize:
        return info.subgroupMinSize
    if vector := re.fullmatch(r"llvmpipe .*, (\d+) bits\)", name):
        return int(vector[1]) // 32
    return 32 if name.startswith("Apple") else {NVIDIA: 32, AMD: 32, INTEL: 8}.get(info.vendorID, 4)


def _target(adapter: Adapter, limits: Any) -> Target:
    return shader_target(
        "wgsl",
        adapter.name,
        adapter.vendor,
        cores=GUESSED_CORES[adapter.kind],
        max_threads=min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
        shared_bytes=limits.maxComputeWorkgroupStorageSize,
        max_buffers=limits.maxStorageBuffersPerShaderStage,
        binding_bytes=limits.maxStorageBufferBindingSize,
        subgroup=adapter.subgroup,
    )


def _lower(limits: Any, target: Target) -> None:
    """The device gets just the target's limits, so that its validation holds the shaders to them."""
    limits.maxComputeInvocationsPerWorkgroup = limits.maxComputeWorkgroupSizeX = target.max_threads
    limits.maxComputeWorkgroupStorageSize = target.shared_bytes
    limits.maxStorageBuffersPerShaderStage = target.max_buffers
    limits.maxStorageBufferBindingSize = target.binding_bytes
