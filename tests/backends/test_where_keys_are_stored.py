"""Where a key is stored changes no bit: in the library's five attention kernels, and in users' segments."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import stored_keys
from calls import adjusted, assert_close, assert_same_bits, call, ints, normal
from stored_keys import Sequence, padded
from support import COMPILED_BACKENDS, HOPPER, ROOT, parse_text, seeds
from test_kinds_of_device import on_lavapipe, with_cooperative_matrices

import deg
from deg.backends.code import plan_for
from deg.backends.triton import tiles
from deg.compiler.front.elaborate import elaborate
from deg.compiler.ir.program import Variant

SPECS = """
    @kernel(batch=B, dynamic=[L, N])
    def whole(
        q: f32[B, L, 2, 16], k: f32[B, N, 16], pos: i32[B, L], sinks: i32, window: i32, *, o: out(f32[B, L, 2, 16]),
    ):
        score[b, l, h, n] = sum(q[b, l, h, d] * k[b, n, d] for d in 16) / 4
        o[b, l, h, e] = attend(
            {score[b, l, h, n]: k[b, n, e] for n in range(pos[b, l] + 1) if n < sinks or n > pos[b, l] - window}
        )

    @kernel(batch=B, dynamic=[L, N])
    def with_sinks(q: f32[B, L, 2, 16], k: f32[B, N, 16], pos: i32[B, L], window: i32, *, o: out(f32[B, L, 2, 16])):
        score[b, l, h, n] = sum(q[b, l, h, d] * k[b, n, d] for d in 16) / 4
        o[b, l, h, e] = attend(
            {score[b, l, h, n]: k[b, n, e] for n in range(min(pos[b, l] + 1, 4))},
            {score[b, l, h, n]: k[b, n, e] for n in range(max(pos[b, l] + 1 - window, 4), pos[b, l] + 1)},
        )

    @kernel(batch=B, dynamic=[L, P, G, M, N])
    def tree(
        q: f32[B, L, 2, 16], root: f32[P, 16], branches: f32[G, M, 16], leaves: f32[B, N, 16], branch: i32[B],
        length: i32[G], pos: i32[B, L], window: i32, *, o: out(f32[B, L, 2, 16]),
    ):
        oldest[b, l] = pos[b, l] + 1 - window
        shared[b] = P + length[branch[b]]
        o[b, l, h, e] = attend(
            {sum(q[b, l, h, d] * root[n, d] for d in 16) / 4: root[n, e] for n in range(max(oldest[b, l], 0), P)},
            {sum(q[b, l, h, d] * branches[branch[b], n, d] for d in 16) / 4: branches[branch[b], n, e]
             for n in range(max(oldest[b, l] - P, 0), M) if n < length[branch[b]]},
            {sum(q[b, l, h, d] * leaves[b, n, d] for d in 16) / 4: leaves[b, n, e]
             for n in range(max(oldest[b, l] - shared[b], 0), min(pos[b, l] + 1 - shared[b], N))},
        )
"""

slow = pytest.mark.skipif(not os.environ.get("DEG_TEST_SLOW"), reason="a software driver compiles this for a minute")


def with_chunk(backend, monkeypatch):
    """A device on which prefill takes its chunks in turn, and the keys in a chunk. The interpreter gets short ones."""
    if not deg.device(backend).software:
        return backend, 1024
    monkeypatch.setattr(tiles, "_SPLIT", 64)
    # A name of its own keeps these plans from other tests.
    return adjusted(backend, cores=1, name="short chunks"), 64 if backend == "triton" else 512


SLOW_IN_SHADERS = ["triton", *(pytest.param(name, marks=slow) for name in COMPILED_BACKENDS[1:])]


@pytest.mark.parametrize("name", SLOW_IN_SHADERS)
def test_five_kernels_agree(name, monkeypatch):
    device, chunk = with_chunk(name, monkeypatch)
    stored_keys.check_five_kernels(device, Sequence.of(10, 2 * chunk + 30), chunk)


def test_a_fork_point_moves_no_bit_in_a_shader():
    one = Sequence.of(1, 512 + 80)
    want = stored_keys.plain("vulkan", one)
    stored_keys.check_forks("vulkan", one, want, [100, 509, 512, 560], room=500)
    assert_same_bits(stored_keys.ragged("vulkan", [one], 16)[0], want)


@on_lavapipe
def test_a_state_is_handed_on_in_cooperative_matrices():
    settings = with_cooperative_matrices() | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run([sys.executable, __file__], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "depth"), [("bf16", 128), ("f16", 64), ("f32", 64), ("f16", 80), ("bf16", 256)])
@pytest.mark.parametrize("queries", [3, 40, 700])
def test_five_kernels_agree_at_a_models_size(dtype, depth, queries, compiled_backend):
    one = Sequence.of(queries, 2048 + 750, (32, 8), depth, dtype)
    stored_keys.check_five_kernels(compiled_backend, one, 1024, sizes=(1, 16, 48, 256))
    for window in (100, 1500):
        want = stored_keys.cached(compiled_backend, one, 0, window=window)
        stored_keys.check_forks(compiled_backend, one, want, [0, 1400, 2047, 2090] * 10, window=window)
        assert_same_bits(stored_keys.ragged(compiled_backend, [one], 16, True, window=window)[0], want)


def test_a_window_across_a_fork_point_and_any_size_of_page(monkeypatch):
    device, chunk = with_chunk("triton", monkeypatch)
    one = Sequence.of(10, 2 * chunk + 30, dtype="f16")
    want = stored_keys.cached(device, one, 0, window=chunk - 9)
    assert_same_bits(stored_keys.paged(device, one.last(2), 5, window=chunk - 9), want[-2:])
    for tokens in (one.last(1), one):
        stored_keys.check_forks(device, tokens, want, [7, chunk + 35, 2 * chunk + 9], window=chunk - 9)


@pytest.mark.parametrize("name", SLOW_IN_SHADERS)
@pytest.mark.parametrize("seed", seeds(4))
def test_a_tree_of_prefixes_has_the_bits_of_whole_sequences(seed, name, load, monkeypatch):
    (device, chunk), choices, kernels = with_chunk(name, monkeypatch), random.Random(seed), load(SPECS)

    def count():
        return choices.choice([0, 32, chunk, choices.randrange(12), choices.randrange(2 * chunk)])

    root, lengths, queries = normal(count(), 16), [count(), count()], [1, 9][seed % 2]
    branches = [normal(n, 16, seed=row) for row, n in enumerate(lengths, 1)]
    branch, leaves = [1, 0, 1], [normal(count() + queries, 16, seed=row) for row in (3, 4, 5)]
    wholes = [np.concatenate([root, branches[which], leaf]) for which, leaf in zip(branch, leaves, strict=True)]
    q, pos = normal(3, queries, 2, 16), np.stack([ints(*range(len(one) - queries, len(one))) for one in wholes])
    window = choices.choice([10**6, 10**6, 20, chunk + 9])

    def stacked(parts):
        return np.stack([padded(one, 0, max(map(len, parts)) + 1) for one in parts])

    arguments = q, root, stacked(branches), stacked(leaves), ints(*branch), ints(*lengths), pos, window
    got = call(kernels.tree, device, *arguments)
    assert_same_bits(got, call(kernels.whole, device, q, stacked(wholes), pos, 0, window))
    assert_close(got, call(kernels.tree, "reference", *arguments))


@pytest.mark.parametrize("name", SLOW_IN_SHADERS)
def test_sinks_before_a_window_have_the_bits_of_a_mask(name, load, monkeypatch):
    (device, chunk), kernels = with_chunk(name, monkeypatch), load(SPECS)
    q, k = normal(1, 10, 2, 16), normal(1, 2 * chunk + 9, 16)
    pos = ints(0, 3, 4, 9, 20, 45, chunk + 2, chunk + 30, 2 * chunk, 2 * chunk + 8)[None]
    k[0, 21:36] = np.nan  # behind every window that has passed it
    want = call(kernels.whole, device, q, k, pos, 4, 10)
    assert_close(want, call(kernels.with_sinks, "reference", q, k, pos, 10))
    assert_same_bits(call(kernels.with_sinks, device, q, k, pos, 10), want)
    assert_same_bits(call(kernels.with_sinks, device, q[:, 4::2], k, pos[:, 4::2], 10), want[:, 4::2])


OWN, SHARED = "{own[b, l, n]: k[b, n, e] for n in ", "{shared[b, l, n]: p[at[b] + n, e] for n in "
CAUSAL = OWN + "range(pos[b, l] + 1 - count[b])}"


@pytest.mark.parametrize(
    ("segments", "said"),
    [
        ([SHARED + "P}", CAUSAL], "continues"),
        ([SHARED + "range(count[b])}", "{0: 0}", CAUSAL], "continues"),
        ([SHARED + "P if n < count[b]}", CAUSAL], "continues"),
        ([SHARED + "range(min(count[b], pos[b, l] + 1))}", CAUSAL], "continues"),
        ([SHARED + "range(count[b])}", SHARED + "range(count[b], pos[b, l])}"], "continues"),
        ([OWN + "range(min(pos[b, l] + 1, P))}", OWN + "range(count[b])}"], "for each query"),
        ([SHARED + "range(count[b] + 1)}", SHARED + "range(P)}"], "for each query"),
        ([OWN + "range(count[b])}", SHARED + "range(P)}"], "for each query"),
        ([SHARED + "P if bias[b, n] > 0}", CAUSAL], "padding"),
        (["{shared[b, l, n] + bias[b, n]: p[n, e] for n in P}", CAUSAL], "padding"),
        (["{shared[b, l, n] + bias[b, n]: p[n, e] for n in range(min(count[b], P))}", CAUSAL], "continues"),
        ([SHARED + "P}", OWN + "range(l - 4, l + 1)}"], "clamps"),
        ([SHARED + "range(3)}"] * 4 + [CAUSAL], "at most 4"),
    ],
)
def test_which_segments_are_one_sequence(segments, said):
    spec = parse_text(f"""
        @kernel(batch=B, dynamic=[L, P])
        def f(
            q: f32[B, L, 16], p: f32[P, 16], k: f32[B, P, 16], bias: f32[B, P], at: i32[B], count: i32[B],
            pos: i32[B, L], *, o: out(f32[B, L, 16]),
        ):
            shared[b, l, n] = sum(q[b, l, d] * p[at[b] + n, d] for d in 16)
            own[b, l, n] = sum(q[b, l, d] * k[b, n, d] for d in 16) + 0 * bias[b, 0] * count[b] * pos[b, l]
            o[b, l, e] = attend({", ".join(segments)})
    """)["f"]
    notes = [one for one in plan_for(elaborate(spec, Variant()), HOPPER).notes if "of the attend" in one]
    assert said in notes[-1]


@pytest.mark.skipif(not os.environ.get("DEG_TEST_SLOW"), reason="compiles the largest tiles; set DEG_TEST_SLOW=1")
def test_hoppers_matrix_instructions_overlap(tmp_path):
    """ptxas waits after each one, in the whole kernel, if it cannot follow an accumulator round a loop."""
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, __file__, tmp_path], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def compile_for_hopper(folder):
    import triton
    from support import library
    from test_triton_compiles import compile_function

    for name, more in ("fork_attention", ()), ("ragged_attention", (("SIZE", 16),)):
        spec = library()[name]
        variant = Variant(
            (("HQ", 32), ("HK", 8), ("D", 128), *more), tuple((one, "bf16") for one in spec.type_variables)
        )
        plan = plan_for(elaborate(spec, variant), HOPPER)
        for kernel in (one for one in plan.kernels if one.threads == 256):
            with open(path := f"{folder}/code.ptx", "w") as file:
                file.write(compile_function(kernel, plan, "sm_90", folder).asm["ptx"])
            command = [triton.knobs.nvidia.ptxas_blackwell.path, "-v", "--gpu-name=sm_90a", path, "-o", os.devnull]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
            assert "registers" in report
            assert "serialized" not in report, kernel.name


def hand_on_in_matrices():
    assert deg.device("vulkan").target.matrices
    one = Sequence.of(1, 1024 + 150, dtype="f16")
    stored_keys.check_forks("vulkan", one, stored_keys.plain("vulkan", one), [1000, 1024, 1024 + 77])


if __name__ == "__main__":
    compile_for_hopper(sys.argv[1]) if sys.argv[1:] else hand_on_in_matrices()
