"""What only a GPU shows of the Triton driver: streams, CUDA graphs, and no waiting on the host."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import deg

pytestmark = pytest.mark.gpu


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def test_a_call_runs_on_the_current_stream_and_never_waits_for_it():
    source, x, stream = random(8, 96), torch.zeros(8, 96, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
    want = deg.ops.rms_norm(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        deg.ops.rms_norm(x)
        torch.cuda._sleep(500_000_000)
        x.copy_(source)
        got = deg.ops.rms_norm(x)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(got, want)


def test_calls_with_scratch_and_staging_are_captured_in_the_users_cuda_graph():
    x, w = random(4096, 4).T, random(64, 4096)
    deg.ops.linear_small(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = deg.ops.linear_small(x, w)
    x.copy_(random(4, 4096))
    graph.replay()
    assert torch.equal(y, deg.ops.linear_small(x.contiguous(), w))


def test_torch_tensors_can_be_recorded():
    count = torch.zeros(3, dtype=torch.int64, device="cuda")
    with deg.device("triton").record() as graph:
        deg.ops.advance(count, 2)
    assert count.tolist() == [0, 0, 0]
    graph.replay()
    graph.replay()
    assert count.tolist() == [4, 4, 4]


def test_a_large_product_runs_as_the_first_work_of_a_new_thread():
    x, w = random(2048, 1024), random(2048, 1024)
    want = deg.ops.linear(x, w)
    got = torch.empty_like(want)
    deg.ops.linear(x, w, y=got).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(deg.ops.linear, x, w, y=got).result()
    assert torch.equal(got, want)


def test_threads_that_follow_one_another_each_repeat_a_call():
    """A new thread often gets the identifier of the last, but not its CUDA context."""
    x = random(8, 96)
    want = deg.ops.rms_norm(x)
    for _ in range(4):
        with ThreadPoolExecutor(1) as pool:
            assert all(torch.equal(got, want) for got in list(pool.map(deg.ops.rms_norm, [x] * 70)))


def test_cuda_tensors_come_back_from_another_backend():
    x = random(3, 96, dtype=torch.float32)
    torch.testing.assert_close(deg.ops.rms_norm(x, backend="reference"), deg.ops.rms_norm(x))


def test_an_output_too_large_for_the_gpu_is_a_backend_error():
    with pytest.raises(deg.BackendError, match="out of memory"):
        deg.ops.rms_norm(random(1, 1024).expand(2**30, 1024))


def test_ten_thousand_calls_leak_no_gpu_memory():
    x, w = random(64, 4096), random(64, 4096)
    before = torch.cuda.memory_allocated()
    for count in range(10_000):
        deg.ops.linear_small(x[: 1 + count % 8], w)
    assert torch.cuda.memory_allocated() <= before
