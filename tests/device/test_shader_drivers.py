"""The Vulkan and WebGPU drivers, on shaders written by hand."""

import gc
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from timeit import timeit

import numpy as np
import pytest
from handmade import dispatch, download, open_driver, shader, upload
from numpy.testing import assert_array_equal
from support import has_gpu

from deg.compiler.errors import BackendError
from deg.compiler.target import Target
from deg.runtime.driver import Range
from deg.runtime.drivers import guard

APIS = ["vulkan", "webgpu"]


@pytest.fixture(scope="module", params=[*APIS, "vulkan without push descriptors"])
def driver(request):
    driver = open_driver(request.param.split()[0])
    if "without" in request.param:
        driver.device.push_descriptors = None
    return driver


def run_script(script, **variables):
    """In a process of its own, which must end cleanly and quietly."""
    source = "from handmade import *\n" + textwrap.dedent(script)
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    environment |= {"PYTHONPATH": paths, **variables}
    result = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, env=environment, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_target_meets_the_default_limits(driver):
    target, least = driver.target, Target("wgsl")
    assert target.name
    for limit in ("max_threads", "shared_bytes", "max_buffers", "binding_bytes"):
        assert getattr(target, limit) >= getattr(least, limit)
    assert target.binding_bytes in [2**n for n in range(27, 32)]
    assert bool(target.loop_limit) == ("llvmpipe" in target.name)


def test_transfers_keep_their_order_and_their_neighbours(driver):
    count = 5_000_003  # several staging buffers
    values = np.arange(count, dtype=np.int32)
    memory, neighbour = upload(driver, values), upload(driver, [7] * 4)
    driver.write(memory, 4, np.int32([-1, -2]).data)
    values[1:3] = -1, -2
    assert_array_equal(download(driver, memory, count), values)
    assert bytes(driver.read(memory, 8, 8)) == values[2:4].tobytes()
    assert bytes(driver.read(memory, 8, 0)) == b""
    driver.write(memory, 0, memoryview(b""))
    cleared = upload(driver, [5] * 4)
    driver.clear(cleared)
    assert [list(download(driver, one, 4)) for one in (cleared, neighbour)] == [[0] * 4, [7] * 4]


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(("groups", "work"), [(1, 0), (65537, 0), (140001, 3e12)])
def test_every_group_runs_once(driver, groups, work, recorded):
    values = np.arange(groups + 9)
    x, y = upload(driver, values), upload(driver, np.ones(groups + 9))
    calls = [dispatch(shader(driver), x, y, groups, k=2, work=work)]
    driver.record(calls).replay() if recorded else driver.submit(calls)
    assert_array_equal(download(driver, y, groups + 9), np.where(values < groups, values + 5, 1))


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_calls_takes_effect_in_order(driver, seed):
    random = np.random.default_rng(seed)
    step = driver.alignment // 4
    models = [random.integers(0, 100, 4 * step).astype(np.int32) for _ in range(4)]
    memories = [upload(driver, model) for model in models]

    def some_dispatch():
        (a, b), (i, j), k = random.permutation(4)[:2], step * random.integers(0, 3, 2), int(random.integers(100))

        def effect():
            models[b][j : j + 2 * step] = 3 * models[b][j : j + 2 * step] + models[a][i : i + 2 * step] + k

        x, y = Range(memories[a], 4 * int(i), 8 * step), Range(memories[b], 4 * int(j), 8 * step)
        return dispatch(shader(driver), x, y, 2 * step, k), effect

    recorded, recorded_effects = zip(*[some_dispatch() for _ in range(12)], strict=True)
    recording = driver.record(recorded)
    for action in random.choice(["submit", "replay", "write", "clear", "read"], 300, p=[0.86, 0.06, 0.04, 0.02, 0.02]):
        which = random.integers(4)
        if action == "submit":
            call, effect = some_dispatch()
            driver.submit([call])
            effect()
        elif action == "replay":
            recording.replay()
            for effect in recorded_effects:
                effect()
        elif action == "write":
            models[which][1:] = random.integers(0, 100, 4 * step - 1)
            driver.write(memories[which], 4, models[which][1:].data)
        elif action == "clear":
            driver.clear(memories[which])
            models[which][:] = 0
        else:
            assert_array_equal(download(driver, memories[which], 4 * step), models[which])
    assert_array_equal([download(driver, memory, 4 * step) for memory in memories], models)


def test_a_recording_runs_nothing_and_keeps_its_memory(driver):
    y = upload(driver, [0] * 4)
    recording = driver.record([dispatch(shader(driver), upload(driver, [1, 2, 3, 4]), y, 4)])
    others = [upload(driver, [-1] * 4) for _ in range(8)]
    assert list(download(driver, y, 4)) == [0] * 4
    recording.replay()
    recording.replay()
    del recording
    driver.record([]).replay()
    assert list(download(driver, y, 4)) == [4, 8, 12, 16]
    assert list(download(driver, others[0], 4)) == [-1] * 4


def test_memory_dropped_under_waiting_work_is_still_read(driver, monkeypatch):
    monkeypatch.setattr(driver.pool, "_allowance", 0)
    y = upload(driver, [0] * 4)
    for turn in range(12):  # growing sizes make the pool destroy blocks
        x = driver.allocate(int(3e6 * 1.3**turn))
        driver.write(x, 0, np.int32([turn] * 4).data)
        driver.submit([dispatch(shader(driver, "y[i] += x[i];"), x, y, 4)])
        del x
    assert list(download(driver, y, 4)) == [66] * 4


@pytest.mark.parametrize("spin_seconds", [0, 60])
def test_synchronize_waits_for_the_work_as_it_does_on_a_gpu(driver, monkeypatch, spin_seconds):
    monkeypatch.setattr(driver, "software", False)
    monkeypatch.setattr(guard, "SPIN_SECONDS", spin_seconds)
    start = "var v = 0; for (var n = 0;" if driver.target.language == "wgsl" else "int v = 0; for (int n = 0;"
    code = shader(driver, start + " n < call.k; n++) { v = v * v + x[n & 3]; } y[i] = v;")
    groups = 50 if "llvmpipe" in driver.target.name else 50_000
    x, y = upload(driver, [1] * 4), driver.allocate(4 * groups)
    recording = driver.record([dispatch(code, x, y, groups, k=50_000)])
    recording.replay()
    download(driver, y, 4)
    # The waiting should all fall in the first of these two.
    seconds = np.zeros((3, 2))
    for turn in seconds:
        recording.replay()
        turn[:] = timeit(driver.synchronize, number=1), timeit(lambda: download(driver, y, 4), number=1)
    assert (seconds[:, 0] > seconds[:, 1]).any()


def test_shuffles_reach_across_the_stated_subgroup(driver):
    size = driver.target.subgroup
    assert size >= 4
    body = f"y[thread] = subgroupShuffleXor(x[thread], {size - 1}u);"
    code = shader(driver, body, threads=64, header="#extension GL_KHR_shader_subgroup_shuffle : require")
    y = driver.allocate(256)
    driver.submit([dispatch(code, upload(driver, range(64)), y, 1)])
    assert_array_equal(download(driver, y, 64), np.arange(64) ^ (size - 1))


def test_threads_share_a_driver(driver):
    def work(seed):
        y = upload(driver, [0] * 4)
        for _ in range(20):
            calls = [dispatch(shader(driver, "y[i] += x[i];"), upload(driver, [seed] * 4), y, 4)]
            driver.submit(calls)
            driver.record(calls).replay()
        return list(download(driver, y, 4))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(8))) == [[40 * seed] * 4 for seed in range(8)]


def test_a_refused_call_runs_no_part_and_spares_the_rest(driver):
    x, y = upload(driver, [1] * 4), upload(driver, [0] * 4)
    good = dispatch(shader(driver), x, y, 4)
    driver.submit([good])
    with pytest.raises(BackendError, match=r"(?s)compile handmade.*nothing"):
        driver.submit([good, dispatch(shader(driver, "nothing = 1;"), x, y, 4)])
    with pytest.raises(BackendError, match="outside a buffer of 16 bytes"):
        driver.submit([dispatch(shader(driver), x, Range(y, 0, 32), 4)])
    with pytest.raises(BackendError, match=r"over this device's limit|failed to allocate"):
        driver.allocate(2**50)
    assert list(download(driver, y, 4)) == [1] * 4


@pytest.mark.parametrize("api", APIS)
def test_validation_failures_are_errors(api, monkeypatch):
    monkeypatch.setenv("DEG_VULKAN_VALIDATION", "1")
    driver = open_driver(api)
    x, y = driver.allocate(1024), driver.allocate(1024)
    with pytest.raises(BackendError, match=r"(?i)alignment"):
        driver.record([dispatch(shader(driver), Range(x, 2, 16), y, 4)])


def test_webgpu_holds_shaders_to_lowered_limits():
    driver = open_driver("webgpu", lambda target: Target("wgsl", target.name))
    x, y = upload(driver, [1] * 4), upload(driver, [0] * 4)
    for code, target in [
        (shader(driver, threads=512), y),
        (shader(driver, "y[i] = subgroupShuffleXor(x[i], 1u);"), y),
        (shader(driver), x),  # read-only and writable at once
    ]:
        with pytest.raises(BackendError, match="handmade"):
            driver.submit([dispatch(code, x, target, 4)])
    driver.submit([dispatch(shader(driver), x, y, 4)])
    assert list(download(driver, y, 4)) == [1] * 4


@pytest.mark.skipif(has_gpu(), reason="it would take all of a GPU's memory from the tests beside it")
def test_running_out_of_memory_is_an_error_that_a_driver_survives():
    printed = run_script("""
        import resource
        from deg.compiler.errors import BackendError
        for driver in map(open_driver, ("vulkan", "webgpu")):
            mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + 3 * 2**29, -1))
            kept = []
            try:
                for _ in range(2):
                    kept.append(driver.allocate(2**30))
            except BackendError as error:
                print("allocate 1,073,741,824 bytes" in str(error))
            kept.clear()
            y = driver.allocate(2**30 - 2**27)  # It fits only once the pool has freed what it held.
            driver.write(y, 0, np.int32([7]).data)
            print(download(driver, y, 1))
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    """)
    assert printed == "True\n[7]\n" * 2


def test_a_lost_webgpu_device_gives_errors_and_never_values():
    printed = run_script("""
        from wgpu.backends.wgpu_native import lib
        from deg.compiler.errors import BackendError
        driver = open_driver("webgpu")
        x, y = upload(driver, [1] * 4), upload(driver, [0] * 4)
        recording = driver.record([dispatch(shader(driver), x, y, 4)])
        lib.wgpuDeviceDestroy(driver.device.handle)
        for call in (lambda: download(driver, y, 4), recording.replay, driver.synchronize):
            try:
                print(call())
            except BackendError as error:
                print(str(error)[:26])
    """)
    assert printed == "The WebGPU device was lost\n" * 3


def test_a_lost_vulkan_device_gives_errors_and_never_values(monkeypatch):
    import vulkan

    from deg.runtime.drivers.vulkan import queue as vulkan_queue

    class Losing:
        def __getattr__(self, name):
            return (lambda *_: vulkan.VK_ERROR_DEVICE_LOST) if name == "vkQueueSubmit" else getattr(vulkan.lib, name)

    driver = open_driver("vulkan")
    y = upload(driver, [0] * 4)
    with monkeypatch.context() as patch, pytest.raises(BackendError, match="Vulkan device was lost"):
        patch.setattr(vulkan_queue, "lib", Losing())
        driver.synchronize()
    with pytest.raises(BackendError, match="Vulkan device was lost"):
        download(driver, y, 4)


def test_vulkan_builds_a_shader_once_across_processes(monkeypatch):
    from deg.backends.shader import glslang

    for _ in range(2):
        driver = open_driver("vulkan", lambda target: replace(target, subgroup=0, matrices=()))
        y = upload(driver, [0] * 4)
        body = "y[i] = int(double(x[i]) * 1.5lf);" if driver.target.f64 else "y[i] = x[i] / 2 * 3;"
        driver.submit([dispatch(shader(driver, body), upload(driver, [2**30 + 2] * 4), y, 4)])
        assert list(download(driver, y, 4)) == [3 * 2**29 + 3] * 4
        monkeypatch.setattr(glslang, "compile_glsl", None)


@pytest.mark.parametrize("api", APIS)
def test_ten_thousand_calls_leak_nothing(api, monkeypatch):
    monkeypatch.setenv("DEG_VULKAN_VALIDATION", "0")
    driver = open_driver(api)
    code, x = shader(driver), upload(driver, range(64))

    def usage_after(count):
        for turn in range(count):
            y = driver.allocate(256 + turn % 7 * 1000)
            driver.submit([dispatch(code, x, y, 1, turn)])
            if turn % 20 == 0:
                driver.record([dispatch(code, upload(driver, [turn] * 4), y, 1)]).replay()
            if turn % 100 == 0:
                download(driver, y, 4)
        driver.synchronize()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array([driver.pool.held, sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")])

    before = usage_after(1500)
    growth = usage_after(10_000) - before
    assert (growth < [2**16, 500, 2**22]).all(), growth


def test_both_drivers_end_quietly_with_work_in_flight():
    printed = run_script("""
        kept = []
        for api in ("vulkan", "webgpu"):
            driver = open_driver(api)
            x, y = upload(driver, range(50000)), upload(driver, [0] * 50000)
            kept.append(driver.record([dispatch(shader(driver), x, y, 50000)] * 5))
            kept[-1].replay()
            driver.submit([dispatch(shader(driver), y, x, 50000)])
        print("done")
    """)
    assert printed == "done\n"


def test_what_is_missing_is_named(tmp_path):
    nowhere = str(tmp_path / "none.json")
    printed = run_script(
        """
        import os
        from deg.compiler.errors import BackendError
        for api, validation in [("vulkan", "1"), ("vulkan", "0"), ("webgpu", "0")]:
            os.environ["DEG_VULKAN_VALIDATION"] = validation
            try:
                open_driver(api)
            except BackendError as error:
                print(error)
        """,
        VK_DRIVER_FILES=nowhere,
        VK_ICD_FILENAMES=nowhere,
        VK_LAYER_PATH=str(tmp_path),
    )
    layer, vulkan, webgpu = printed.splitlines()
    assert "vulkan-validationlayers" in layer
    assert "mesa-vulkan-drivers" in vulkan
    assert "mesa-vulkan-drivers" in webgpu
