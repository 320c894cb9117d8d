"""Ctrl-C at any moment leaves a device usable, and each call has run once or not at all.

Python looks for signals as a function starts and as a builtin returns. So these tests count such moments, and send a
real SIGINT at each in turn.
"""

import gc
import itertools
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from support import has_gpu

import deg
from deg.runtime.interrupts import held

SPECS = """
    @kernel
    def count(a: inout(i32[N]), b: inout(i32[M]), *, old: out(i32[N])):
        old[n] = a[n]
        a[n] = a[n] + 1
        b[m] = b[m] + 1
"""
TRIES = 40  # moments of one action, evenly spread


@pytest.fixture(autouse=True)
def usual_handler():
    """A test run in the background starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupt(action, moment):
    """Gives the count of moments that passed, and the KeyboardInterrupt if there was one."""
    passed = 0

    def watch(_frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and (passed := passed + 1) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    gc.disable()  # other tests' garbage may have finalisers, which would swallow it
    try:
        sys.setprofile(watch)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        return passed, error
    finally:
        sys.setprofile(None)
        gc.enable()
    return passed, None


def assert_whole_or_nothing(action, read, step=1, tries=TRIES):
    """`action` adds `step` to every number that `read` gives."""
    for _ in range(3):  # compiles, and makes the shortcut
        action()
    total, _ = interrupt(action, 0)
    outcomes = set()
    # A wait for a busy GPU makes more calls than were counted, so the last moment never comes.
    for moment in [*np.unique(np.linspace(1, total + 1, tries).astype(int)), 2**62]:
        before = read()
        passed, error = interrupt(action, moment)
        assert error or passed < moment, "the interrupt was lost"
        (change,) = set(read() - before)
        assert change == step or (error and change == 0)
        outcomes.add(change)
    assert outcomes == {0, step}


def reader(*tensors):
    return lambda: np.concatenate([one.cpu() if torch.is_tensor(one) else one for one in tensors], dtype=int)


@pytest.mark.parametrize("kind", ["dense", "staged", "host", "mixed"])
def test_a_call_of_two_passes(backend, load, kind):
    count, device = load(SPECS).count, deg.device(backend)
    a = np.zeros(3, np.int32) if kind == "host" else device.zeros(6, "i32")[:: 1 + (kind == "staged")]
    b = np.zeros(5, np.int32) if kind in ("host", "mixed") else device.zeros(10, "i32")[:: 1 + (kind == "staged")]
    few = backend == "triton" and not has_gpu()  # the interpreter is slow under a profiler
    assert_whole_or_nothing(lambda: count(a, b, backend=backend), reader(a, b), tries=8 if few else TRIES)


def test_a_shortcut_of_two_passes(load):
    a, b = (torch.zeros(n, dtype=torch.int32, device="cuda" if has_gpu() else "cpu") for n in (3, 5))
    assert_whole_or_nothing(lambda: load(SPECS).count(a, b, backend="triton"), reader(a, b), tries=20)


def test_a_replay(backend):
    device = deg.device(backend)
    counter = device.zeros(1, "i32")
    calls = 12 if backend == "webgpu" else 2  # WebGPU replays in chunks
    with device.record() as graph:
        for _ in range(calls):
            deg.ops.advance(counter)
    assert_whole_or_nothing(graph.replay, reader(counter), step=calls, tries=12)


def test_work_that_waits_in_a_batch_is_not_lost_or_repeated(shader_backend):
    counter = deg.device(shader_backend).zeros(1, "i32")
    for moment in itertools.count(1):
        deg.ops.advance(counter)
        _, error = interrupt(counter.numpy, moment)
        assert counter.numpy().tolist() == [moment]
        if not error:
            break


@pytest.mark.parametrize("stride", [1, 2])
def test_a_write(backend, stride):
    array, turns = deg.device(backend).zeros(6, "i32")[::stride], []

    def read():
        turns.append(array.numpy())
        return turns[-1]

    read()
    assert_whole_or_nothing(lambda: array.write(turns[-1] + 1), read)


def test_the_traceback_of_an_interrupted_write_can_be_collected(shader_backend):
    """CPython crashes on a memoryview that is still lent out when its cycle is collected."""
    array = deg.device(shader_backend).zeros(4, "i32")
    for moment in itertools.count(1):
        cycle = [interrupt(lambda: array.write([1, 2, 3, 4]), moment)[1]]
        if not cycle[0]:
            break
        cycle.append(cycle)
    gc.collect()
    assert array.numpy().tolist() == [1, 2, 3, 4]


def test_recording_ends_wherever_it_is_interrupted(backend):
    device = deg.device(backend)
    counter, graphs = device.zeros(1, "i32"), []

    def record():
        with device.record() as graph:
            graphs.append(graph)
            deg.ops.advance(counter)

    record()
    for moment in itertools.count(1):
        graphs.clear()
        _, error = interrupt(record, moment)  # it keeps its frames alive, as an interactive session's does
        assert counter.numpy().tolist() == [0]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not error:
            break
    graphs[0].replay()
    assert counter.numpy().tolist() == [1]


def test_the_programs_own_code_can_be_interrupted_while_recording():
    reached = []
    with pytest.raises(KeyboardInterrupt), deg.device("reference").record():
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
    assert not reached


def test_a_first_call(shader_backend, load):
    """The interrupt comes while it compiles."""
    count, device = load(SPECS).count, deg.device(shader_backend)

    def tried(length, moment):
        a, b = device.zeros(length, "i32"), device.zeros(2, "i32")
        passed, _ = interrupt(lambda: count(a, b), moment)
        count(a, b)
        assert set(reader(a, b)()) in ({1}, {2})
        return passed

    total = min(tried(length, 0) for length in (101, 103))
    for turn, moment in enumerate(np.linspace(1, total, 6).astype(int)):
        tried(105 + 2 * turn, moment)


def test_a_long_wait_on_vulkan_hears_an_interrupt(monkeypatch):
    import vulkan

    from deg.runtime.drivers.vulkan import queue

    class Busy:
        waits = 0

        def __getattr__(self, name):
            return getattr(vulkan.lib, name)

        def vkWaitForFences(self, *_):
            self.waits += 1
            assert self.waits == 1
            signal.raise_signal(signal.SIGINT)
            return vulkan.VK_TIMEOUT

    device = deg.device("vulkan")
    device.synchronize()
    array = device.array([7])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(queue, "lib", Busy())
        array.numpy()
    assert array.numpy().tolist() == [7]


def test_the_programs_own_handlers_run_once_each_after_the_block():
    events = []
    before = signal.signal(signal.SIGTERM, lambda number, _: events.append(number))
    try:
        with pytest.raises(KeyboardInterrupt), held:
            with held:
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGINT):
                    signal.raise_signal(number)
            events.append("end")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert events == ["end", signal.SIGTERM]


def test_another_thread_holds_nothing_back():
    inside, done = threading.Event(), threading.Event()

    def work():
        with held:
            inside.set()
            done.wait(60)

    threading.Thread(target=work).start()
    assert inside.wait(60)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    done.set()
