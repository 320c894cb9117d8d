import json
import math

import numpy as np
import pytest

import deg
from deg.runtime import trace


def test_a_trace_holds_each_variant_once_with_its_largest_call(tmp_path):
    device, path = deg.device("reference"), tmp_path / "calls.json"
    x, cache = device.zeros((9, 16), "f16"), device.zeros((1, 1, 2, 4))
    deg.ops.rms_norm(x[:, :8])  # a call that is warm by then is noted too
    deg.ops.softmax(x)
    with deg.trace(path):
        for rows in (2, 9, 3):
            deg.ops.rms_norm(x[:rows], eps=math.inf)
        deg.ops.rms_norm(x[:, :8])
        deg.ops.kv_retain(cache, cache.copy(), present_k=cache)
    dense, strided, retain = trace.read(path)
    assert (dense.kernel, dense.variant.sizes, dense.variant.absent) == ("rms_norm", (("C", 16),), {"w"})
    assert dense.variant.types == (("T", "f16"), ("W", "f32"))
    assert (dense.values["R"], dense.values["eps"], dense.spans["x"]) == (9, math.inf, 288)
    assert (strided.variant.strided, strided.values["x.stride0"]) == ({"x"}, 2)
    assert retain.variant.aliased == {"present_k"}
    json.loads(path.read_text(), parse_constant=pytest.fail)


def test_a_block_that_raises_leaves_the_last_trace(tmp_path):
    path = tmp_path / "calls.json"
    path.write_text("before")
    with pytest.raises(deg.ArgumentError), deg.trace(path):
        deg.ops.rms_norm(np.zeros(3))
    assert path.read_text() == "before"
    assert not trace.listeners


def test_a_path_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    with pytest.raises(deg.ArgumentError, match="a folder that exists"), deg.trace(tmp_path / "missing" / "calls.json"):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a trace"),
        ("[]", "not a trace"),
        ('{"version": 1, "calls": [{"kernel": "rms_norm"}]}', "not a trace"),
        ('{"version": 3, "calls": []}', "version 3, not 1 or 2"),
    ],
)
def test_a_damaged_trace_is_refused(tmp_path, text, message):
    (tmp_path / "calls.json").write_text(text)
    with pytest.raises(deg.ArgumentError, match=message):
        trace.read(tmp_path / "calls.json")
