"""On Hopper a dispatch of attention may begin beside the one before it, and waits where it needs that one's results."""

import numpy as np
import pytest
import stored_keys
from calls import assert_same_bits, ints
from stored_keys import Sequence
from support import HOPPER, library

import deg
from deg.backends.code import plan_for, triton_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir import host
from deg.compiler.ir.program import Variant
from deg.compiler.ir.tile import Await

SIZES = {"HQ": 32, "HK": 8, "D": 128}
OPTIONS = {"scale": 1.0, "window": 0, "softcap": 0.0}


def planned(name, **sizes):
    spec = library()[name]
    variant = Variant(tuple((SIZES | sizes).items()), tuple((one, "bf16") for one in spec.type_variables))
    return plan_for(elaborate(spec, variant), HOPPER)


def waits_at_once(launch):
    first = next((one for one in launch.kernel.body if isinstance(one, Await)), None)
    return first is None or bool(host.evaluate(first.condition, launch.values))


def test_only_a_dispatch_that_follows_its_own_calls_begins_early():
    """The first of a call would read inputs that another kernel is still writing."""
    forks, ragged = planned("fork_attention"), planned("ragged_attention", SIZE=16)
    for plan, sizes, wanted in [
        (forks, dict(B=64, L=1, P=5000, CAP=200), [True, False, True]),
        (forks, dict(B=16, L=1, P=5000, CAP=200), [True, False]),
        (forks, dict(B=16, L=1, P=63, CAP=200), [True]),
        (forks, dict(B=2, L=1, P=63, CAP=5000), [True, True]),
        (ragged, dict(S=64, B=64, PAGES=999, SLOTS=99), [True, True, True, False, True]),
        (ragged, dict(S=6, B=6, PAGES=999, SLOTS=99), [True] * 4),
    ]:
        assert [waits_at_once(one) for one in plan.launches(SIZES | OPTIONS | sizes)] == wanted, sizes


def test_a_dispatch_that_begins_early_ends_after_the_one_before():
    plan = planned("fork_attention")
    own = plan.launches(SIZES | OPTIONS | dict(B=64, L=1, P=5000, CAP=200))[1].kernel
    test, wait = triton_for(own, plan).source.splitlines()[-2:]
    assert test.startswith("    if ")
    assert wait == "        tl.extra.cuda.gdc_wait()"


@pytest.mark.gpu
@pytest.mark.parametrize("forks", [8, 64])
@pytest.mark.parametrize("prefix", [40, 2048, 2000])
def test_calls_in_a_chain_see_each_others_results(forks, prefix):
    device, one = deg.device("triton"), Sequence.of(1, prefix + 100, (32, 8), 128, "bf16")
    pool = [device.array(x[:prefix].swapaxes(0, 1).copy()) for x in (one.k, one.v)]
    own = [device.array(np.stack([x[prefix:].swapaxes(0, 1)] * forks)) for x in (one.k, one.v)]
    places = [device.array(ints(*[value] * forks)) for value in (99, 0, prefix)]
    start = device.array(np.stack([one.q] * forks))

    def chain():
        q = start
        for _ in range(6):
            q = deg.ops.fork_attention(q, *pool, *own, *places, scale=3.0)
        return q

    for _ in range(6):
        one = one._replace(q=stored_keys.cached(device, one, 0, scale=3.0))
    with device.record() as graph:
        recorded = chain()
    graph.replay()
    for got in recorded, chain():
        assert_same_bits(got.numpy(), np.stack([one.q] * forks))
