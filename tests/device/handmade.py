"""Small shaders written by hand, which try a driver apart from the compiler."""

import importlib
import struct

import numpy as np

from deg.backends.compiled import Binding, Shader
from deg.runtime.driver import Dispatch, Range

WGSL = """
struct Call { first: u32, last: u32, k: i32 }
@group(0) @binding(0) var<uniform> call: Call;
@group(0) @binding(1) var<storage, read> x: array<i32>;
@group(0) @binding(2) var<storage, read_write> y: array<i32>;
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(local_invocation_index) thread: u32) {
    let i = call.first + group.x + group.y * grid.x;
    if (i < call.last) { BODY }
}
"""

GLSL = """#version 450
HEADER
layout(local_size_x = THREADS) in;
layout(binding = 0) uniform Call { uint first; uint last; int k; } call;
layout(binding = 1) readonly buffer X { int x[]; };
layout(binding = 2) buffer Y { int y[]; };
void main() {
    uint thread = gl_LocalInvocationIndex;
    uint i = call.first + gl_WorkGroupID.x + gl_WorkGroupID.y * gl_NumWorkGroups.x;
    if (i < call.last) { BODY }
}
"""

ACCUMULATE = "y[i] = 3 * y[i] + x[i] + call.k;"
"""It shows a group that runs twice, or out of order."""


def open_driver(name, adjust=None):
    return importlib.import_module(f"deg.runtime.drivers.{name}.opening").open_driver(adjust)


def shader(driver, body=ACCUMULATE, threads=1, header="", subgroup=0):
    source = WGSL if driver.target.language == "wgsl" else GLSL
    source = source.replace("BODY", body).replace("THREADS", str(threads)).replace("HEADER", header)
    return Shader("handmade", source, (("k", "i32"),), (Binding("x", 0, False), Binding("y", 0, True)), subgroup)


def dispatch(code, x, y, groups, k=0, work=0):
    """`x` and `y` are each a Range or a whole Memory."""
    ranges = tuple(one if isinstance(one, Range) else Range(one, 0, one.size) for one in (x, y))
    return Dispatch(code, struct.pack("i", k), ranges, groups, work)


def upload(driver, values):
    values = np.asarray(values, np.int32)
    memory = driver.allocate(values.nbytes)
    driver.write(memory, 0, values.data)
    return memory


def download(driver, memory, count):
    return np.frombuffer(driver.read(memory, 0, 4 * count), np.int32)
