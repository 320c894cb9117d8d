"""A driver's layout of cooperative matrices is used only if every thread's elements fit it."""

import dataclasses

import numpy as np
import pytest
from calls import trial_of

import deg
from deg.backends import code
from deg.backends.build import profiles
from deg.backends.shader.layouts import elements, layout_from
from deg.compiler.ir.plan import kernels_in

H100 = profiles.named("sm_90")["glsl"].target


@pytest.mark.parametrize("layout", H100.fragments, ids=lambda one: str(dataclasses.astuple(one.shape)))
def test_a_layout_is_read_back_in_any_order_of_elements(layout):
    for one in (layout, dataclasses.replace(layout, lefts=layout.lefts[::-1])):
        assert layout_from(one.shape, elements(one, 32)) == one


def two_threads_swapped(held):
    held[2, [5, 6]] = held[2, [6, 5]]


def a_row_a_thread(held):
    """As on RDNA 3, where two threads hold each row of an operand."""
    held[0] = np.arange(32)[:, None] % 16 * 16 + np.arange(16)


def an_element_twice(held):
    held[1, :, 1] = held[1, :, 0]


@pytest.mark.parametrize("change", [two_threads_swapped, a_row_a_thread, an_element_twice])
def test_any_other_is_not_used(change):
    held = elements(layout := H100.fragments[-1], 32)
    change(held)
    assert layout_from(layout.shape, held) is None


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q3_k", "q6_k", "iq4_xs"])
def test_packed_weights_go_from_memory_to_the_matrix_units_in_pairs(name):
    plan = code.plan_for(trial_of(deg.ops.linear, M=1, N=64, K=256, T="f16", W=name).program, H100)
    source = code.shader_for(next(iter(kernels_in(plan.steps))), plan).source
    assert "deg_pair_line(" in source and "coopMatLoad" not in source
