"""From a tile kernel to a shader: the passes, in order."""

import dataclasses
import weakref
from functools import partial

from deg.backends.compiled import Shader
from deg.backends.fp8 import emulate_fp8
from deg.backends.lookups import bound_lookups
from deg.backends.shader.as_written import fence_regroupings
from deg.backends.shader.control import mark_uniform, name_loop_bounds, nest_periods, prefetch_loads
from deg.backends.shader.distribute import distribute
from deg.backends.shader.hoisting import hoist_address_loads
from deg.backends.shader.matrix_dots import hold_totals_in_fragments
from deg.backends.shader.overlapped_dots import overlap_steps
from deg.backends.shader.printer import Main, main_of, render
from deg.backends.shader.shelves import shelve_right_operands
from deg.backends.shader.staging import set_sums_apart
from deg.compiler.ir.cleanup import expand_range_tests
from deg.compiler.ir.plan import Plan
from deg.compiler.ir.tile import Kernel
from deg.compiler.ir.verify import Passes, run_passes
from deg.compiler.target import Target

_mains: weakref.WeakKeyDictionary[Kernel, dict[str, tuple[Main, dict[Target, Shader]]]] = weakref.WeakKeyDictionary()


def lower(kernel: Kernel, plan: Plan, target: Target) -> Shader:
    passes: Passes[Kernel] = [
        expand_range_tests,
        bound_lookups,
        fence_regroupings,
        emulate_fp8,
        set_sums_apart,
        hold_totals_in_fragments,
        partial(shelve_right_operands, shared_bytes=plan.target.shared_bytes),
        overlap_steps,
        partial(distribute, shared_bytes=plan.target.shared_bytes),
        mark_uniform,
        name_loop_bounds,
        prefetch_loads,
        hoist_address_loads,
        nest_periods,
    ]
    if target.language not in (known := _mains.setdefault(kernel, {})):
        known[target.language] = main_of(kernel, run_passes(kernel, passes), plan, target.language), {}
    main, shaders = known[target.language]
    # A build asks for several sizes of subgroup, which matter only to butterflies.
    key = target if main.butterflies else dataclasses.replace(target, subgroup=0)
    return shaders.get(key) or shaders.setdefault(key, render(kernel, main, plan, target))
