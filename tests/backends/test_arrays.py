"""Device arrays, their views, and recorded graphs."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support import BF16, F16, F32

import deg

VIEWS = {
    "row": lambda a: a[1],
    "element": lambda a: a[1, -1, 2, ...],
    "columns": lambda a: a[:, :, 1:4],
    "whole words": lambda a: a[:, 1:, :4],
    "reversed": lambda a: a[::-1, :, ::-2],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "off a word": lambda a: a.reshape(-1)[1:8],
    "reshaped": lambda a: a[..., :4].reshape(15, 2, 2)[:, None],
    "empty": lambda a: a[:, 5:],
}


@pytest.fixture
def device(backend):
    return deg.device(backend)


def counting(shape, dtype=F32):
    return (np.arange(np.prod(shape)) + 1).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [F32, BF16, np.dtype(np.int8)], ids=str)
def test_a_view_reads_and_writes_its_own_elements_and_no_others(device, dtype):
    for name, view in VIEWS.items():
        want = counting((3, 5, 8), dtype)
        array = device.array(want)
        np.testing.assert_array_equal(view(array).numpy(), view(want), name, strict=True)
        view(want)[...] = -view(want)
        view(array).write(view(want))
        np.testing.assert_array_equal(array.numpy(), want, name)


def test_arrays_take_lists_int64_and_a_type(device):
    assert device.array(np.array([2**40, -(2**40), 3])).numpy().tolist() == [2**31 - 1, -(2**31), 3]
    assert [device.array(data).dtype for data in ([1], [1.5], [True], np.ones(3, F16))] == ["i32", "f32", "bool", "f16"]
    assert device.array(np.ones(3), "bf16").numpy().dtype == BF16
    flags = device.zeros(3, "bool")
    flags[1:].write([True, False])
    assert np.asarray(flags).tolist() == [False, True, False]


def test_zeros_are_zero_in_memory_that_was_used_before(device):
    device.array(counting((5, 7))).numpy()
    assert not device.zeros((5, 7), np.float32).numpy().any()


def test_an_array_shares_nothing_with_the_host(device):
    data = counting(4)
    array = device.array(data)
    data[0] = array.numpy()[1] = 0
    assert array.numpy().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda a: a.write(np.ones((2, 2), F32)), deg.ArgumentError, r"should be f32\[2, 3\], but is f32\[2, 2\]"),
        (lambda a: a.write(np.ones((2, 3), F16)), deg.ArgumentError, r"should be f32\[2, 3\], but is f16\[2, 3\]"),
        (lambda a: a.reshape(4, -1), deg.ArgumentError, "cannot take the shape"),
        (lambda a: a.reshape(-2, -3), deg.ArgumentError, "cannot take the shape"),
        (lambda a: a.T.reshape(6), deg.ArgumentError, r"`.copy\(\)` it first"),
        (lambda a: a.transpose(0, 0), deg.ArgumentError, "name each of the array's 2 once"),
        (lambda a: a[[0, 1]], deg.ArgumentError, "not list"),
        (lambda a: a[2], IndexError, "out of range"),
        (lambda a: a[0, 0, 0], IndexError, "too many indices"),
        (lambda a: a.device.zeros((2, -1)), deg.ArgumentError, "no negative extent"),
        (lambda a: a.device.zeros(2.5), deg.ArgumentError, "whole numbers"),
        (lambda a: a.device.zeros(2, "f64"), deg.ArgumentError, "but is f64"),
        (lambda a: a.device.array("text"), deg.ArgumentError, "but is str"),
    ],
)
def test_misuse_of_an_array_is_refused(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(deg.device("reference").zeros((2, 3)))


@pytest.mark.parametrize("shape", [(2**25, 2**25), (2**40, 2**40)])
def test_running_out_of_memory_is_a_backend_error(device, shape):
    with pytest.raises(deg.BackendError):
        device.zeros(shape)


def test_recording_runs_nothing_and_each_replay_sees_the_data_of_its_time(device):
    table, ids = counting((6, 8)), device.array([0, 1])
    on_device = device.array(table)
    with device.record() as graph:
        deg.ops.advance(ids, 2)
        rows = deg.ops.embedding(on_device, ids[::-1])  # through a staged copy
        first = deg.ops.embedding(rows, [0])
    assert ids.numpy().tolist() == [0, 1]
    graph.replay()
    graph.replay()
    np.testing.assert_array_equal(rows.numpy(), table[[5, 4]])
    ids.write([1, 0])
    graph.replay()
    device.synchronize()
    np.testing.assert_array_equal(first.numpy(), table[[2]])


def test_a_graph_keeps_its_arrays_alive_and_then_lets_them_go(device):
    x = device.array(counting((2, 8)))
    want, watched = deg.ops.rms_norm(x).numpy(), weakref.ref(x)
    with device.record() as graph:
        y = deg.ops.rms_norm(x)
    del x
    for _ in range(3):
        device.zeros((2, 8))
    graph.replay()
    np.testing.assert_array_equal(y.numpy(), want)
    del graph
    gc.collect()
    assert watched() is None


def test_a_replay_can_be_recorded_and_a_graph_can_be_empty(device):
    count = device.zeros(1, "i32")
    with device.record() as once:
        deg.ops.advance(count)
    with device.record() as nothing:
        pass
    with device.record() as twice:
        for graph in (once, nothing, once):
            graph.replay()
    nothing.replay()
    twice.replay()
    assert count.numpy().tolist() == [2]


def test_recording_refuses_the_host_and_spares_other_threads(device):
    count = device.zeros(1, "i32")
    with device.record() as graph:
        for refused in (count.numpy, lambda: count.write([1]), device.record().__enter__, graph.replay):
            with pytest.raises(deg.BackendError, match="record"):
                refused()
        with pytest.raises(deg.ArgumentError, match="`x` should be on the device while recording"):
            deg.ops.rms_norm(counting(4), backend=device)
        other = threading.Thread(target=deg.ops.advance, args=[count])
        other.start()
        other.join()
    graph.replay()
    assert count.numpy().tolist() == [1]


def test_a_block_that_raises_ends_the_recording_and_leaves_no_graph(device):
    count = device.zeros(1, "i32")
    with pytest.raises(KeyError), device.record() as graph:
        raise KeyError
    with pytest.raises(deg.BackendError, match="has completed"):
        graph.replay()
    deg.ops.advance(count)
    assert count.numpy().tolist() == [1]


def test_memory_from_a_garbage_cycle_can_be_used_again(backend):
    """A traceback that is kept makes such a cycle."""
    device, values = deg.device(backend), np.arange(12345, dtype=np.float32)
    cycle = [device.array(values)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert (device.array(values + 1).numpy() == values + 1).all()


def test_a_device_says_its_memory_in_bytes(backend):
    device = deg.device(backend)
    if device.software:
        with open("/proc/meminfo") as sizes:
            assert device.capacity == pytest.approx(1024 * int(sizes.readline().split()[1]), rel=0.01)
    else:
        assert device.capacity is None if backend == "webgpu" else 2**28 <= device.capacity < 2**40
