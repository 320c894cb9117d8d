"""GPUs that Triton does not support, and releases and interfaces that deg cannot count on. Most are simulated."""

import ctypes
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from click.testing import CliRunner
from support import has_gpu

import deg
from deg.commands.devices import backends_to_use, devices
from deg.compiler.target import Target
from deg.runtime import discovery
from deg.runtime.drivers.reference import ReferenceDevice
from deg.runtime.drivers.triton import cuda, launch
from deg.runtime.drivers.triton.device import TritonDevice

PLACE = "cuda" if has_gpu() else "cpu"


class OnSecondGpu(torch.Tensor):
    is_cuda, device = True, torch.device("cuda", 1)


class OnFirstGpu(torch.Tensor):
    is_cuda, device = True, torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """Pretends that torch sees GPUs of these architectures, and that Vulkan has a GPU too."""

    def pretend(*architectures):
        gpus = [
            TritonDevice(torch.device("cuda", n), Target("triton", "GPU", one)) for n, one in enumerate(architectures)
        ]
        vulkan = ReferenceDevice()
        vulkan.name, vulkan.software = "vulkan", False
        found = {("triton", None): gpus[0], ("vulkan", None): vulkan, ("webgpu", None): None}
        found |= {("triton", n): one for n, one in enumerate(gpus)}
        monkeypatch.setattr(discovery, "_findings", {key: discovery.Finding(key[0], one) for key, one in found.items()})

    return pretend


def chosen_for(kind, backend=None):
    return discovery.choose({"x": torch.ones(1).as_subclass(kind)}, backend).name


@pytest.mark.parametrize("architecture", ["sm_61", "sm_75", "gfx803", "gfx906", "gfx90c", "gfx1010", "gfx1030"])
def test_triton_is_not_the_default_where_it_is_not_supported(machine, architecture, monkeypatch):
    machine(architecture)
    assert deg.device().name == chosen_for(OnFirstGpu) == "vulkan"
    assert deg.devices() == ["vulkan", "reference", "triton"]
    assert backends_to_use([]) == ["vulkan"]
    printed = CliRunner().invoke(devices).output
    assert f"Triton does not support {architecture}" in printed and "go to vulkan" in printed
    assert chosen_for(OnFirstGpu, "triton") == "triton"
    monkeypatch.setenv("DEG_BACKEND", "triton")
    assert deg.device().name == chosen_for(OnFirstGpu) == "triton"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120", "gfx908", "gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_triton_is_the_default_where_it_is_supported(machine, architecture):
    machine(architecture)
    assert deg.device().name == chosen_for(OnFirstGpu) == "triton"


def test_a_tensor_goes_by_its_own_gpu(machine):
    machine("sm_75", "sm_90")
    assert (chosen_for(OnFirstGpu), chosen_for(OnSecondGpu)) == ("vulkan", "triton")


def test_a_triton_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.2.0")
    with pytest.raises(deg.BackendError, match=r"Triton 3\.2\.0 is too old"):
        deg.device("triton", adjust=lambda target: target)


@pytest.fixture(params=[(triton, "3.10.0"), (torch, "2.14.0a0+git12ab")], ids=["triton", "torch"])
def untried(request, monkeypatch):
    """A device that was opened under a later release."""
    package, version = request.param
    with monkeypatch.context() as patch:
        patch.setattr(package, "__version__", version)
        device = deg.device("triton", adjust=lambda target: target)
    assert f"{package.__name__} {version}" in device.description
    return device


def test_an_untried_release_gives_the_same_bits_with_no_shortcut(untried, monkeypatch):
    torch.manual_seed(0)
    rows = 2048 if has_gpu() else 3  # on Hopper, a large product has descriptors
    x, w = (torch.randn(rows, 1024 if has_gpu() else 32, device=PLACE).half() for _ in range(2))
    calls = [(deg.ops.linear, x, w), (deg.ops.linear_small, x[:2], w), (deg.ops.rms_norm, x)]
    wanted = [kernel(*arguments, backend="triton") for kernel, *arguments in calls]
    monkeypatch.delattr(torch._C._dynamo, "guards")
    monkeypatch.setattr(cuda, "starter", None)
    for (kernel, *arguments), want in zip(calls, wanted, strict=True):
        for _ in range(3):
            assert torch.equal(kernel(*arguments, backend=untried), want)


def test_the_public_launch_asks_nothing_of_a_kernel_but_its_grid(monkeypatch):
    started = []

    class Compiled:
        def __getitem__(self, grid):
            return lambda *arguments: started.append((grid, arguments))

    def prepare(job):
        return launch.Launches(job, device.target, torch.device("cuda", 0), public=True)

    device = deg.device("triton", adjust=lambda target: target)
    monkeypatch.setattr(device, "prepare", prepare)
    monkeypatch.setattr(launch, "_compiled", lambda *_: Compiled())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    counter = torch.zeros(3, dtype=torch.int32, device=PLACE)
    deg.ops.advance(counter, 7, backend=device)
    ((grid, (pointer, *parameters)),) = started
    assert (grid, pointer.data_ptr(), pointer.dtype) == ((1, 1, 1), counter.data_ptr(), torch.int32)
    assert 7 in parameters


def loaded(function):
    about = dict(num_warps=4, shared=256, launch_pdl=False, target=SimpleNamespace(backend="cuda"))
    about |= dict.fromkeys(("global_scratch_size", "profile_scratch_size", "instrumentation_mode"), 0)
    return SimpleNamespace(function=function, metadata=SimpleNamespace(**about))


def test_cudas_own_call_gets_each_launchs_arguments_and_a_failure_ends_them(monkeypatch):
    seen = []
    words = ctypes.POINTER(ctypes.c_void_p)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(cuda._Configuration), ctypes.c_void_p, words, ctypes.c_void_p)
    def launch_kernel(configuration, function, arguments, _):
        values = [ctypes.c_uint64.from_address(arguments[n]).value for n in range(5)]
        seen.append((function, configuration[0].grid[0], configuration[0].stream, values))
        return 700 if configuration[0].stream == 13 else 0

    driver = SimpleNamespace(cuLaunchKernelEx=launch_kernel, cuGetErrorString=lambda *_: 0)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    start, places = cuda.starter([(loaded(1), 6, (5, 0), (9,)), (loaded(2), 8, (2,), (1.0, -1))])
    start(12, *(1000 + place for place in places))
    assert seen == [(1, 6, 12, [1005, 1000, 9, 0, 0]), (2, 8, 12, [1002, 0x3F800000, 0xFFFFFFFF, 0, 0])]
    with pytest.raises(RuntimeError, match="CUDA error 700"):
        start(13, 0, 0, 0)
    assert len(seen) == 3


def test_without_cudas_library_launches_are_left_to_triton(monkeypatch):
    def absent(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", absent)
    monkeypatch.setattr(cuda, "_driver", cuda._driver.__wrapped__)
    assert not cuda.is_simple(loaded(1))


def test_the_environment_may_be_any_mapping():
    script = """
import os
os.environ = dict(os.environ)
import deg
x = deg.device("reference").zeros(1, "i32")
deg.ops.advance(x)
from deg.runtime.discovery import PEEKED, peek
os.environ["DEG_BACKEND"] = "reference"
print(x.numpy(), peek(PEEKED))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1] reference\n"
