"""The host chooses among programs by scalars, where that spares a device work."""

import pytest
from support import HOPPER, library, parse_text

from deg.backends.code import plan_for
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir import host
from deg.compiler.ir.expr import walk
from deg.compiler.ir.plan import Branch
from deg.compiler.ir.program import Variant
from deg.compiler.ir.tile import expressions


@pytest.mark.parametrize(
    ("test", "branches"),
    [("flag", True), ("count > 2", True), ("M > 2", False), ("scale > 2", False), ("m > 2", False)],
)
def test_only_integer_and_bool_scalars_choose(test, branches):
    spec = parse_text(f"""
        @kernel(batch=M)
        def f(x: f32[M, K], flag: bool, count: i32, scale: f32, *, y: out(f32[M])):
            if {test}:
                y[m] = sum(x[m, k] for k in K)
            else:
                y[m] = max(x[m, k] for k in K)
    """)["f"]
    (step,) = plan_for(elaborate(spec, Variant((("K", 64),))), HOPPER).steps
    assert isinstance(step, Branch) == branches


@pytest.mark.parametrize(("group", "compiled_in"), [(120, True), (128, True), (130, False)])
def test_the_usual_groups_of_linear_int4_are_compiled_in(group, compiled_in):
    sizes = {"N": 64, "K": 960, "GROUPS": 8}
    plan = plan_for(elaborate(library()["linear_int4"], Variant(tuple(sizes.items()))), HOPPER)
    launches = plan.launches(sizes | {"M": 1, "group": group})
    assert launches
    assert all("group" not in map(host.name_of, one.kernel.parameters) for one in launches) == compiled_in


@pytest.mark.parametrize(("base", "negates"), [(2, False), (0.5, True)])
def test_only_a_base_below_one_pays_for_negated_scores(base, negates):
    sizes = {"H": 2, "D": 64}
    plan = plan_for(elaborate(library()["merge_states"], Variant(tuple(sizes.items()))), HOPPER)
    (launch,) = plan.launches(sizes | {"P": 3, "N": 5, "base": base})
    assert any(one.op == "neg" for one in walk(expressions(launch.kernel.body))) == negates
