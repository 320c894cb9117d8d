"""A few calls that between them use every schedule, for trying a kind of device that is not the usual one.

As a script, it tries the named backends and prints their targets. A driver reads its settings only as it loads, so
other settings need another process.
"""

import dataclasses
import json
import sys

import invariance
from calls import adjusted, assert_passes, trial_of

import deg
from deg import ops


def check_rows(device):
    invariance.check_batches(ops.rms_norm, device, (1, 17), R=33, C=1000)
    assert_passes(trial_of(ops.qk_norm, S=3, HQ=4, HK=2, D=64, T="bf16", W="bf16"), device)
    assert_passes(trial_of(ops.sample, V=1000, seed=[1, 2, 3], pos=[0, 5, 5]), device)


def check_products(device):
    invariance.check_batches(ops.linear, device, (1, 9, 33, 129), M=513, N=40, K=72, T="f16", W="f16")
    invariance.check_batches(ops.linear_int4, device, (1, 2, 3), M=9, N=24, K=256, GROUPS=8, T="f16")


def check_grouped_and_reduced_products(device):
    experts = [[row % 3, row % 5] for row in range(70)]
    invariance.check_batches(ops.expert_linear, device, (1,), J=1, E=4, N=24, K=16, T="f16", W="f16", expert=experts)
    invariance.check_batches(ops.token_logprobs, device, (1,), M=40, V=1100, K=16, T="f16", W="f16")


def check_packed_products(device):
    invariance.check_batches(ops.linear, device, (1,), M=9, N=24, K=256, T="f16", W="q5_k")  # in strands
    assert_passes(trial_of(ops.linear_small, M=1, N=8, K=96, T="f16", W="iq4_nl"), device)


def check_attention(device):
    invariance.check_cached_attention(device, length=40, keys=70, tokens=(0, 39), window=50, dtype="f16")


def check_recurrences(device):
    invariance.check_steps("fork_delta_rule", device, (1, 3), L=4, B=2, H=1, HV=2, K=128, V=24, N=1)


CHECKS = (check_rows, check_products, check_attention, check_recurrences)

if __name__ == "__main__":
    for backend in sys.argv[1:]:
        for check in CHECKS:
            check(backend)
        if deg.device(backend).target.matrices:
            check_grouped_and_reduced_products(backend)
            check_packed_products(backend)
            without_layouts = adjusted(backend, fragments=())
            invariance.check_batches(ops.linear, without_layouts, (1, 33), M=513, N=40, K=72, T="f16", W="f16")
            check_attention(without_layouts)
    print(json.dumps([dataclasses.asdict(deg.device(backend).target) for backend in sys.argv[1:]]))
