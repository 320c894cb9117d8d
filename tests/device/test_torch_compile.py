"""Kernels inside `torch.compile` and autograd. Tensors are on the GPU if there is one, else on `reference`."""

import copy
import pickle

import pytest
import torch
from packed_samples import sample
from support import has_gpu, load_text
from torch._dynamo.testing import CompileCounterWithBackend

import deg
from deg.integrations.pytorch import operator_for

PLACE = "cuda" if has_gpu() else "cpu"

GEGLU = """
    @kernel(batch=M, dynamic=[N])
    def größe(x: T[*M, 2 * N], scale: f32 = N**-0.5, *, y: out(KIND[*M, N]), KIND: dtype = f32):
        y[m, n] = scale * x[m, n] * x[m, N + n]
"""


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def random(*shape):
    return torch.randn(shape, device=PLACE)


def integers(*values):
    return torch.tensor(values, device=PLACE)


def retained(cache):
    return {"past_k": cache, "past_v": random(2, 1, 3, 8), "present_k": cache}


CALLS = {
    "rms_norm": lambda: {"x": random(2, 3, 8), "eps": 1e-3},
    "attention": lambda: {name: random(2, 3, 2, 8) for name in "qkv"} | {"causal": True, "lse": True},
    "add_rms_norm": lambda: {"x": random(3, 8), "residual": random(3, 8), "w": random(8)},
    "linear": lambda: {"x": random(8, 3).T, "w": random(5, 8), "y": random(3, 5)},
    "embedding": lambda: {"table": sample("q4_0", 5, 64)[0].to(PLACE), "ids": integers(4, 1)},
    "kv_retain": lambda: retained(random(2, 1, 3, 8)),
    "advance": lambda: {"pos": integers(1, 2), "by": 3},
}


@pytest.mark.parametrize("name", CALLS)
def test_operators_pass_opcheck(name):
    results = torch.library.opcheck(*operator_for(deg.ops[name], **CALLS[name]()))
    assert set(results.values()) == {"SUCCESS"}


def block(x, residual, w, qkv, indptr):
    """Returned, passed, optional and in-place tensors, views of one buffer, a list, a size given as `P + 1`."""
    hidden = deg.ops.add_rms_norm(x, residual, w)
    deg.ops.qk_norm(qkv[:, :2], qkv[:, 2:3], w, w, eps=1e-3)
    attended, lse = deg.ops.attention(qkv[:, None, :2], qkv[:, None, 2:3], qkv[:, None, 3:], lse=True)
    merged, _ = deg.ops.variable_length_merge_states(attended[:, 0], lse[:, 0], indptr, base=2)
    picked = deg.ops.embedding(hidden, [1, 0], y=x.new_empty(2, 8))
    return merged + 1, picked, MINE.größe(hidden, KIND="f16")


MINE = load_text(GEGLU)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_batch_size_with_the_eager_results(compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for rows in (5, 6, 11):
        given = [random(rows, 8), random(rows, 8), random(8), random(rows, 4, 8), integers(*range(rows + 2))]
        twins = [one.clone() for one in given]
        torch.testing.assert_close((compiled(*given), given), (block(*twins), twins), rtol=0, atol=0)
    assert counter.frame_count == 1


def test_an_edited_spec_is_another_operator():
    x, edited = random(3, 8), load_text(GEGLU.replace("scale *", "-scale *"))
    compiled = torch.compile(lambda kernel, x: kernel(x), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(MINE.größe, x), -compiled(edited.größe, x))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_packed_tensors_get_a_graph_for_each_format_and_width(compiler):
    """q4_0 and iq4_nl store rows of one shape, so only the format tells them apart."""

    def step(x, w):
        return deg.ops.linear(x, w=w[1]) + 1, deg.ops.embedding(w[0], [2, 0]), x.new_zeros(w.shape)

    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for seed, (name, width, rows) in enumerate([("q4_0", 64, 5), ("q4_0", 64, 7), ("iq4_nl", 64, 5), ("nf4", 128, 5)]):
        x, w = random(rows, width), sample(name, 2, 3, width, seed=seed)[0].to(PLACE)
        torch.testing.assert_close(compiled(x, w), step(x, w), rtol=0, atol=0)
    assert counter.frame_count == 3


def test_device_arrays_run_outside_the_graph():
    (w, values), x, device = sample("q8_0", 8, 96), random(3, 96).cpu(), deg.device("vulkan")
    for held in (device.array(w), device.array(values)):
        y = torch.compile(lambda x, w: deg.ops.linear(2 * x, w), backend="aot_eager")(x, held)
        torch.testing.assert_close(torch.tensor(y.numpy()), 2 * x @ torch.tensor(values).T, atol=1e-4, rtol=0)


def test_a_module_that_holds_a_packed_tensor_can_be_copied_and_compiled():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return deg.ops.linear(x, self.w)

    layer, x = Layer(), random(3, 256)
    layer.w = pickle.loads(pickle.dumps(sample("q4_k", 8, 256)[0].to(PLACE)))
    assert torch.equal(torch.compile(copy.deepcopy(layer), backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("output", [0, 1], ids=["returned", "in place"])
def test_the_forward_pass_runs_with_gradients_on_and_the_backward_one_is_refused(compiled, output):
    def step(x, w):
        residual = x * 2
        return deg.ops.add_rms_norm(x, residual, w), residual

    x, w = random(3, 8), random(8).requires_grad_()
    results = (torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step)(x, w)
    torch.testing.assert_close(results, step(x, w.detach()), rtol=0, atol=0)
    with pytest.raises(deg.BackendError, match="add_rms_norm: deg is for inference and has no backward pass"):
        results[output].sum().backward()


def test_a_parameter_is_not_written_behind_autograds_back():
    x, residual = random(3, 8), torch.zeros(3, 8, device=PLACE, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        deg.ops.add_rms_norm(x, residual, x[0])
    assert not residual.any()


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_compiled_kernels_run_in_torchs_cuda_graphs(packed):
    def step(x, w):
        return deg.ops.linear_small(deg.ops.rms_norm(x), w) + 1

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    w = sample("q4_k", 64, 4096)[0].to(PLACE) if packed else random(64, 4096)
    for _ in range(4):
        x = random(2, 4096)
        assert torch.equal(compiled(x, w), step(x, w))
