import dataclasses
import json
from pathlib import Path

import pytest
from support import library

from deg import BackendError
from deg.backends import code, tuning
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.planner import make_plan
from deg.compiler.target import Target

HOPPER = Target("triton", "A Test GPU/1", "sm_90", cores=132, shared_bytes=232448)
KEY = "contract 1 x 1 x bf16 128 x 4096 x 4096"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path))


def linear(columns=4096, depth=4096):
    return elaborate(library()["linear"], Variant((("K", depth), ("N", columns)), (("T", "bf16"), ("W", "bf16"))))


def tile_for(rows, target=HOPPER):
    (launch,) = code.plan_for(linear(), target).launches({"M": rows})
    return launch.kernel.notes[0].split(",")[0]


def test_a_saved_choice_is_used_for_its_rows_and_device_only():
    assert tile_for(100) == "tile: 64 x 64 x 128"
    tuning.save(HOPPER, {KEY: (128, 64, 64, 4, 4, 1)})
    assert tile_for(100) == "tile: 128 x 64 x 64"
    assert tile_for(200) == "tile: 64 x 128 x 128"
    assert tile_for(100, dataclasses.replace(HOPPER, name="Another")) == "tile: 64 x 64 x 128"


def test_saving_keeps_earlier_choices():
    tuning.save(HOPPER, {"one": (1,)})
    path = tuning.save(HOPPER, {"two": (2, 3)})
    assert json.loads(path.read_text()) == {
        "version": 1,
        "device": "A Test GPU/1",
        "language": "triton",
        "choices": {"one": [1], "two": [2, 3]},
    }


def test_a_tile_that_the_rules_do_not_offer_is_passed_over():
    tuning.save(HOPPER, {KEY: (7, 7)})
    assert tile_for(100) == "tile: 64 x 64 x 128"


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 2, "choices": {}}', "of version 2"), ("{", "not a tuning table"), ("[]", "not a")]
)
def test_a_table_that_cannot_be_read_is_named_and_kept(text, cause):
    path = tuning.users_table(HOPPER)
    path.write_text(text)
    for use in (lambda: tile_for(1), lambda: tuning.save(HOPPER, {})):
        with pytest.raises(BackendError, match=cause) as caught:
            use()
        assert str(path) in str(caught.value)
    assert path.read_text() == text


def test_every_shipped_choice_is_one_that_the_rules_offer():
    shipped = tuning.read(Path(tuning.__file__).with_name("tables") / "nvidia-h100-80gb-hbm3.triton.json")
    assert shipped
    for key, numbers in shipped.items():
        rules = code.rules_for(HOPPER)
        make_plan(linear(*map(int, key.split(" x ")[-2:])), HOPPER, rules)
        assert numbers in rules.offered[key]


@pytest.mark.parametrize("columns", [576, 2560, 4096, 12288])
def test_each_number_of_rows_gets_the_tile_that_the_rule_gives_it(columns):
    """A tile is made once, however many separate ranges it serves."""
    rules, key = code.rules_for(HOPPER), "contract 1 x 1 x bf16 {} x " + f"{columns} x 4096"
    plan = make_plan(linear(columns), HOPPER, rules)
    for most in range(128, 4097, 128):
        wanted = "tile: {} x {} x {},".format(*rules.offered[key.format(most)][0])
        for rows in (max(most - 127, 65), most):
            assert plan.launches({"M": rows})[0].kernel.notes[0].startswith(wanted), rows
    assert len({(kernel.notes, kernel.stages) for kernel in plan.kernels}) == len(plan.kernels)
