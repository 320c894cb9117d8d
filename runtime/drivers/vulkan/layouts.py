"""Finds out which thread holds which elements of a cooperative matrix. Vulkan leaves that to the driver."""

import dataclasses

import numpy as np

from deg.backends.compiled import Binding, Shader
from deg.backends.shader.layouts import MOST_ELEMENTS, layout_from, probe_source, worth_probing
from deg.compiler.target import Fragments, MatrixShape
from deg.runtime.driver import Dispatch, Range, ShaderDriver


def read_layouts(driver: ShaderDriver) -> tuple[Fragments, ...]:
    shapes = sorted(filter(worth_probing, driver.target.matrices), key=dataclasses.astuple)
    return tuple(filter(None, [_read(driver, shape) for shape in shapes]))


def _read(driver: ShaderDriver, shape: MatrixShape) -> Fragments | None:
    subgroup = driver.target.subgroup
    shader = Shader("layout_probe", probe_source(shape, subgroup), (), (Binding("held", 0, True),), subgroup)
    memory = driver.allocate(size := 3 * subgroup * MOST_ELEMENTS * 4)
    driver.submit([Dispatch(shader, b"", (Range(memory, 0, size),), 1)])
    return layout_from(shape, np.frombuffer(driver.read(memory, 0, size), np.float32).reshape(3, subgroup, -1))
