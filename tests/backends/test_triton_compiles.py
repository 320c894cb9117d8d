"""Triton's own compiler accepts the generated code, for NVIDIA and AMD. The interpreter never runs it.

Triton decides whether to interpret as it is imported, so this file also runs as a script in a process that does not.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, library, parse_text

from deg.backends.code import plan_for, triton_for
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.target import Target

GPUS = {
    "sm_90": (("cuda", 90, 32), Target("triton", "", "sm_90", cores=132, shared_bytes=232448, f64=True)),
    "gfx942": (("hip", "gfx942", 64), Target("triton", "", "gfx942", cores=304, shared_bytes=65536, f64=True)),
}
TRITON_TYPES = {"f64": "fp64", "f32": "fp32", "f16": "fp16", "bool": "i1"}


def printed_by(function, gpu, cache):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, function.__name__, gpu]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles(gpu, tmp_path):
    assert printed_by(compile_library, gpu, tmp_path) == list(library())


def test_a_bias_is_added_after_a_sum_of_one_step(tmp_path):
    """Triton would start the sum from the bias, and so round otherwise than in a tile that takes several steps."""
    assert printed_by(count_additions, "sm_90", tmp_path) == ["1", "1"]


def test_no_packed_addition_reaches_the_assembler(tmp_path):
    packed, split = map(int, printed_by(count_packed_additions, "sm_90", tmp_path))
    assert packed == 0 < split


def compile_function(kernel, plan, gpu, folder):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from deg.templates.triton_loader import deg_compiled

    function = triton_for(kernel, plan)
    path = Path(folder, f"{function.name}.py")
    path.write_text(function.source, encoding="utf-8")
    found = importlib.util.spec_from_file_location(function.name, path)
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    jitted = getattr(module, function.name)

    elements = {tensor.name: TRITON_TYPES.get(tensor.dtype, tensor.dtype) for tensor in kernel.tensors}
    types = [f"*{TRITON_TYPES.get(dtype, dtype)}" for _, dtype in function.buffers]
    types += [f"tensordesc<{elements[one.buffer]}{list(one.block)}>" for one in function.descriptors]
    types += ["fp32" if dtype == "f32" else "i32" for _, dtype in function.parameters]
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, parameter in enumerate(jitted.params[: len(function.buffers)])
        if not (parameter.do_not_specialize or parameter.do_not_specialize_on_alignment)
    }
    source = ASTSource(jitted, dict(zip(jitted.arg_names, types, strict=True)), attrs=aligned)
    target = GPUTarget(*GPUS[gpu][0])
    return deg_compiled(lambda **more: triton.compile(source, target, function.options | more), gpu == "sm_90")


def compile_library(gpu):
    """Compiles each kernel's last case, which is a 16-bit one. Of many tiles, it takes the smallest and the largest."""
    target = GPUS[gpu][1]
    for name, spec in library().items():
        plan = plan_for(elaborate(spec, variant_of(spec, spec.cases[-1])), target)
        products = [kernel for kernel in plan.kernels if kernel.schedule == "contract"]
        for kernel in (one for one in plan.kernels if one not in products[1:-1]):
            with tempfile.TemporaryDirectory() as folder:
                compiled = compile_function(kernel, plan, gpu, folder)
            assert compiled.metadata.shared <= target.shared_bytes, f"{kernel.name}: {compiled.metadata.shared} bytes"
        print(name)


def count_additions(gpu):
    for dtype in ("f32", "bf16"):
        variant = Variant((("K", 32), ("N", 16)), (("T", dtype), ("W", dtype)))
        plan = plan_for(elaborate(library()["linear"], variant), GPUS[gpu][1])
        with tempfile.TemporaryDirectory() as folder:
            code = compile_function(plan.kernels[0], plan, gpu, folder).asm["ttir"]
        assert "scf.for" not in code
        print(code.count("arith.addf"))


def count_packed_additions(gpu):
    spec = parse_text("""
        @kernel(batch=M)
        def small_sums(x: f16[M, C], shift: i8[C], *, y: out(f32[M, C])):
            y[m, c] = sum(x[m, j] * ((shift[j] + j) % 3) for j in C) * c
    """)["small_sums"]
    plan = plan_for(elaborate(spec, Variant((("C", 8),), ())), GPUS[gpu][1])
    with tempfile.TemporaryDirectory() as folder:
        code = compile_function(plan.kernels[0], plan, gpu, folder).asm["ptx"]
    print(code.count("add.s16x2"), code.count("add.s16 h1"))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
