"""Trains patched models on two gloo processes, and compares each with the original on one. Takes a folder."""

import os
import sys
from datetime import timedelta

os.environ.update(CUDA_VISIBLE_DEVICES="", DEG_BACKEND="reference", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
from small_models import TOKENS, logits_of, model_of
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import deg


def replicated(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(model, mesh):
    """Each convolution apart, since a mixer must then call it to see its weights."""
    for module in [*(one for one in model.modules() if isinstance(one, torch.nn.Conv1d)), *model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def flattened(model, mesh):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


def step(model, tokens):
    """The logits before and after it."""
    before = logits_of(model, tokens)
    before.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.3).step()
    with torch.no_grad():
        return before.detach(), logits_of(model, tokens)


def train(rank, folder):
    store = distributed.FileStore(os.path.join(folder, "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    mesh, mine = distributed.init_device_mesh("cpu", (2,)), slice(rank, rank + 1)
    start, end = step(model_of("qwen3_next").train(), TOKENS[:2, :5])
    assert (end - start).abs().max() > 0.1
    with deg.patch(alone := model_of("qwen3_next")):
        bits = logits_of(alone, TOKENS[mine, :5])
    for spread in (replicated, sharded, flattened):
        for is_patched_first in (True, False):
            model = model_of("qwen3_next").train()
            patch = deg.patch(model) if is_patched_first else None
            model = spread(model, mesh)
            patch = patch or deg.patch(model)
            before, after = step(model, TOKENS[mine, :5])
            assert torch.equal(before, bits), (spread.__name__, is_patched_first, patch)
            assert not patch.risks, (spread.__name__, is_patched_first, patch)
            torch.testing.assert_close(after, end[mine], rtol=1e-3, atol=1e-3)
            sys.stdout.write(f"{spread.__name__} agrees\n")
            sys.stdout.flush()
    split = parallelize_module(model_of("llama", vocab_size=62), mesh, {"lm_head": ColwiseParallel()})
    try:
        deg.patch(split)
    except deg.ArgumentError as error:
        assert "`lm_head` has its weights split" in str(error)
    else:
        raise AssertionError("a model with tensor parallelism was patched")
    distributed.destroy_process_group()


if __name__ == "__main__":
    model_of("qwen3_next")  # imports once what both would
    torch.multiprocessing.start_processes(train, (sys.argv[1],), nprocs=2, start_method="fork")
