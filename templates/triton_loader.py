# Has Triton compile a function so that it is right, and fits the GPU.
# deg's runtime imports this, and each generated module holds a copy of it.
# There a kernel may have the name of a standard module, so those are used only as the file loads.

import re
import threading
import typing

import triton

_CHOOSING = threading.Lock()  # the choice of assembler is the whole process's
_PACKED_ADD = re.compile(r"add\.[su]16x2\s+([^,]+), ([^,]+), ([^;]+);")
_TWO_ADDS = (
    r"{ .reg .b16 h<4>; mov.b32 {h0, h1}, \2; mov.b32 {h2, h3}, \3; "
    r"add.s16 h0, h0, h2; add.s16 h1, h1, h3; mov.b32 \1, {h0, h1}; }"
)
_LOOP = re.compile(r"^(\$L__BB\w+):(?=(.*\n)[^\n]*bra(?:\.uni)?\s+\1;)", re.MULTILINE | re.DOTALL)
_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S+ \{[^}]*\}, \{")
_WAIT_FOR_ALL = "wgmma.wait_group.sync.aligned 0;"


def _wait_for_registers(code: str) -> tuple[str, int]:
    """Ends each step of a loop with its matrix instructions done, if they read registers and it never waits for all.

    Otherwise the next step writes its operands over those that are still being read.
    """
    loops = [one for one in _LOOP.finditer(code) if _FROM_REGISTERS.search(one[2]) and _WAIT_FOR_ALL not in one[2]]
    for end in sorted((one.end(2) for one in loops), reverse=True):
        code = f"{code[:end]}{_WAIT_FOR_ALL}\n{code[end:]}"
    return code, len(loops)


def deg_compiled(build: typing.Callable[..., typing.Any], hopper: bool) -> typing.Any:
    """What `build` compiles, clear of faults in Triton 3.6 and its ptxas. `build` takes further options."""
    knobs = triton.knobs.nvidia
    with _CHOOSING, knobs.scope():
        # Where matrices of two layouts take turns in the same shared memory, 12.8 addresses the second through a
        # register that it never set. Triton ships 12.9 too, for later GPUs.
        if hopper and knobs.ptxas.version == "12.8":
            knobs.ptxas = knobs.ptxas_blackwell.path
        kernel = build()
        # Both may lose the constant in an addition of two 16-bit pairs, which LLVM makes of sums of small integers.
        code, count = _PACKED_ADD.subn(_TWO_ADDS, kernel.asm.get("ptx", ""))
        code, waits = _wait_for_registers(code)
        if count or waits:
            cache = triton.runtime.cache.get_cache_manager(kernel.hash)
            kernel = build(ir_override=cache.put(code, "mended.ptx", binary=False))
    return kernel


def deg_loaded(function: typing.Any, *arguments: typing.Any, **options: typing.Any) -> typing.Any:
    """A jit function compiled for the current GPU, with the most stages that fit. They change no bit.

    A tile's rule allows for its matrices alone. Triton may also stage a bias, or an operand before it is converted.
    """
    hopper = triton.runtime.driver.active.get_current_target().arch == 90
    if hopper and hasattr(function, "deg_preferred"):
        twin, more = function.deg_preferred
        try:
            return deg_loaded(twin, *arguments, **options | more | {"num_stages": 1})
        except (triton.OutOfResources, triton.CompilationError, RuntimeError):
            pass  # Gluon refuses copies that it cannot prove aligned, and the plain function gives the same bits
    kernel = deg_compiled(lambda **more: function.warmup(*arguments, grid=(1,), **options, **more), hopper)
    try:
        kernel[(1, 1, 1)]  # loads it
    except triton.OutOfResources:
        if options["num_stages"] == 1:
            raise
        return deg_loaded(function, *arguments, **options | {"num_stages": options["num_stages"] - 1})
    return kernel
