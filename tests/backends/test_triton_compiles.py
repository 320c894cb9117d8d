"""Triton's own compiler accepts the generated code, for NVIDIA and AMD. The interpreter never runs it.

Triton decides whether to interpret as it is imported, so this file also runs as a script in a process that does not.
"""

import dataclasses
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from calls import trial_of
from support import ROOT, library, parse_text

import deg
from deg.backends.code import plan_for, triton_for
from deg.compiler.front.cases import variant_of
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant
from deg.compiler.target import Target

GPUS = {
    "sm_90": (("cuda", 90, 32), Target("triton", "", "sm_90", cores=132, shared_bytes=232448, f64=True)),
    "gfx942": (("hip", "gfx942", 64), Target("triton", "", "gfx942", cores=304, shared_bytes=65536, f64=True)),
    "gfx1100": (("hip", "gfx1100", 32), Target("triton", "", "gfx1100", cores=48, shared_bytes=65536, f64=True)),
}
MODEL = {"N": 4096, "K": 4096, "C": 4096, "D": 128, "HQ": 32, "HK": 8}
TRITON_TYPES = {"f64": "fp64", "f32": "fp32", "f16": "fp16", "bool": "i1", "e4m3": "fp8e4nv", "e5m2": "fp8e5"}


def names_for(gpu):
    """For AMD every third kernel, unless DEG_TEST_SLOW is set."""
    return list(library())[:: 1 if gpu == "sm_90" or os.environ.get("DEG_TEST_SLOW") else 3]


def printed_by(function, gpu, cache):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, function.__name__, gpu]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_the_library_compiles(gpu, tmp_path):
    assert printed_by(compile_library, gpu, tmp_path) == names_for(gpu)


def test_the_largest_tiles_fit_in_the_registers_of_rdna(tmp_path):
    assert printed_by(compile_largest_tiles, "gfx1100", tmp_path) == ["fork_attention", "linear"]


@pytest.mark.skipif(not os.environ.get("DEG_TEST_SLOW"), reason="takes many minutes; set DEG_TEST_SLOW=1")
@pytest.mark.parametrize("gpu", ["gfx942", "gfx1100"])
def test_no_case_spills_at_its_own_size_or_a_models(gpu, tmp_path):
    assert printed_by(compile_every_case, gpu, tmp_path) == list(library())


def test_a_bias_is_added_after_a_sum_of_one_step(tmp_path):
    """Triton would start the sum from the bias, and so round otherwise than in a tile that takes several steps."""
    assert printed_by(count_additions, "sm_90", tmp_path) == ["1", "1"]


@pytest.mark.parametrize(
    ("gpu", "instructions"), [("sm_90", "shfl.sync.idx cvt.rn.satfinite.e5m2x2.f32"), ("gfx942", "")]
)
def test_tables_and_small_types_compile(gpu, instructions, tmp_path):
    assert printed_by(compile_small_things, gpu, tmp_path) == ["compiled", *instructions.split()]


def test_a_step_ends_with_its_operands_in_registers_read(tmp_path):
    assert printed_by(last_waits, "sm_90", tmp_path) == ["0", "0"]


def test_every_tile_for_fp8_uses_one_kind_of_instruction(tmp_path):
    """The other kind sums in more bits, so a row's bits would follow the tile."""
    assert printed_by(list_fp8_instructions, "sm_90", tmp_path) == ["wgmma.mma_async.e4m3"]


def test_a_warps_terms_are_dealt_as_triton_takes_them(tmp_path):
    """Otherwise a row would have other bits alone than in a batch."""
    assert printed_by(list_runs, "sm_90", tmp_path) == ["4"] * 4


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
    jitted, options = getattr(jitted, "deg_preferred", (jitted, {}))
    if jitted.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as ASTSource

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
    target, options = GPUTarget(*GPUS[gpu][0]), function.options | options
    return deg_compiled(lambda **more: triton.compile(source, target, options | more), gpu == "sm_90")


def check_resources(kernels, plan, gpu):
    """Each kernel fits in shared memory and, on AMD, where Triton's output says so, in registers."""
    for kernel in kernels:
        with tempfile.TemporaryDirectory() as folder:
            compiled = compile_function(kernel, plan, gpu, folder)
        title = f"{kernel.name} for {plan.program.variant}"
        assert compiled.metadata.shared <= plan.target.shared_bytes, f"{title}: {compiled.metadata.shared} bytes"
        if gpu.startswith("gfx"):
            spills = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", compiled.asm["amdgcn"])
            assert spills == ["0", "0"], f"{title} spills: {spills}"


def compile_library(gpu):
    """Compiles each kernel's last case, which is a 16-bit one. Of a schedule's tiles, it takes the largest."""
    for name in names_for(gpu):
        spec = library()[name]
        plan = plan_for(elaborate(spec, variant_of(spec, spec.cases[-1])), GPUS[gpu][1])
        largest = {kernel.schedule: kernel for kernel in plan.kernels}
        check_resources(plan.kernels if os.environ.get("DEG_TEST_SLOW") else largest.values(), plan, gpu)
        print(name)


def compile_largest_tiles(gpu):
    for name, sizes in ("fork_attention", {"HQ": 32, "D": 128, "HK": 8}), ("linear", {"K": 200, "N": 72}):
        for dtype in ("f32", "bf16"):
            spec = library()[name]
            variant = Variant(tuple(sizes.items()), tuple((one, dtype) for one in spec.type_variables))
            plan = plan_for(elaborate(spec, variant), GPUS[gpu][1])
            check_resources(plan.kernels[-1:], plan, gpu)
        print(name)


def compile_every_case(gpu):
    for name, spec in library().items():
        own = [variant_of(spec, case) for case in spec.cases]
        model = {"K": 128, "V": 128} if "V" in spec.dimensions else {} if "conv" in name or "scan" in name else MODEL
        large = [dataclasses.replace(one, sizes=tuple((n, model.get(n, size)) for n, size in one.sizes)) for one in own]
        for variant in dict.fromkeys(own + [one for one in large if not one.packed]):  # whose rows have a length
            plan = plan_for(elaborate(spec, variant), GPUS[gpu][1])
            check_resources(plan.kernels, plan, gpu)
        print(name)


def compile_small_things(gpu):
    spec = parse_text(f"""
        FEW = {[n * n for n in range(16)]}
        MANY = {[n * n for n in range(300)]}

        @kernel(batch=M)
        def small(x: f16[M, 64], w: u16[32, 64], a: u32[32], b: e4m3[32], *, y: out(e5m2[M, 32]), z: out(i16[M, 32])):
            total[m, n] = sum(x[m, k] * FEW[w[n, k] & 15] for k in 64)
            y[m, n] = log1p(total[m, n]) * b[n] * bitcast(f16, a[n]) * MANY[a[0]]
            z[m, n] = bitcast(u8, e4m3(total[m, n])) + MANY[a[n]]
    """)["small"]
    plan = plan_for(elaborate(spec, Variant()), GPUS[gpu][1])
    with tempfile.TemporaryDirectory() as folder:
        code = compile_function(plan.kernels[-1], plan, gpu, folder).asm.get("ptx", "")
    print("compiled", *(one for one in ("shfl.sync.idx", "cvt.rn.satfinite.e5m2x2.f32") if one in code))


def list_fp8_instructions(gpu):
    kinds = set()
    for columns, depth in [(4096, 1024), (8, 72)]:
        plan = plan_for(elaborate(library()["linear_fp8"], Variant((("K", depth), ("N", columns)))), GPUS[gpu][1])
        for kernel in {plan.kernels[0], plan.kernels[-1]}:
            with tempfile.TemporaryDirectory() as folder:
                code = compile_function(kernel, plan, gpu, folder).asm["ptx"]
            kinds |= {".".join(one) for one in re.findall(r"(wgmma.mma_async|mma.sync)\S*\.(e4m3|f16)", code)}
    print(*kinds)


def list_runs(gpu):
    trials = (
        trial_of(deg.ops.linear_small, M=1, N=16, K=64, T="f16", W="q8_0"),
        trial_of(deg.ops.linear_small, M=1, N=16, K=64, T="bf16", W="iq4_nl"),
    )
    for plan in (plan_for(trial.program, GPUS[gpu][1]) for trial in trials):
        with tempfile.TemporaryDirectory() as folder:
            code = compile_function(plan.kernels[0], plan, gpu, folder).asm["ttgir"]
        print(re.findall(r"deg_dealt\(\w+, (\d+)", triton_for(plan.kernels[0], plan).source)[0])
        print(*set(re.findall(r"kWidth = (\d+)", code)))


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


def last_waits(gpu):
    """Of the smallest and the largest wgmma tile: how many matrix instructions may still run as the loop goes round."""
    sizes, types = (("K", 1024), ("N", 4096), ("GROUPS", 8)), (("T", "bf16"),)
    plan = plan_for(elaborate(library()["linear_int4"], Variant(sizes, types)), GPUS[gpu][1])
    for rows in (16, 4096):
        with tempfile.TemporaryDirectory() as folder:
            kernel = plan.launches({"M": rows, "group": 128})[0].kernel
            code = compile_function(kernel, plan, gpu, folder).asm["ptx"]
        after = code[code.rindex("wgmma.mma_async") :]
        print(
            re.findall(r"wait_group\.sync\.aligned (\d+)", after[: re.search(r"bra\S*\s+\$L__BB", after).start()])[-1]
        )


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
