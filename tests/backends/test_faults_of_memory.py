"""The ways in which GPU kernels go wrong about addresses, aliases and caches, each with its right result."""

import numpy as np
import pytest
from calls import adjusted, assert_close, assert_same_bits, call, ints, normal, trial_of
from support import BF16, F16, F32

import deg
from deg import checking, ops

# Each takes an array and a function that puts one on the device, and gives a view there with the same values.
VIEWS = {
    "transposed": lambda x, put: put(x.T.copy()).transpose(),
    "sliced": lambda x, put: put(np.pad(x, 3, constant_values=9))[(slice(3, -3),) * x.ndim],
    "stepped": lambda x, put: put(x.repeat(2, -1))[..., ::2],
    "reversed": lambda x, put: put(x[::-1, ..., ::-1].copy())[::-1, ..., ::-1],
    "one element in": lambda x, put: put(np.pad(x.ravel(), (1, 0)))[1:].reshape(x.shape),
}


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_the_bits_of_a_dense_copy(view, dtype, backend):
    x, w = normal(16, 96, dtype=dtype), normal(24, 96, dtype=dtype)
    for put in (deg.device(backend).array, np.asarray):
        for kernel, arguments in ((ops.rms_norm, [x]), (ops.linear, [x, w])):
            got = kernel(*[VIEWS[view](one, put) for one in arguments], backend=backend)
            assert_same_bits(got if put is np.asarray else got.numpy(), call(kernel, backend, *arguments))


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_updated_in_place(view, backend):
    q, k, w = normal(3, 4, 24, dtype=F16), normal(3, 2, 24, dtype=F16), normal(24, dtype=F16)
    put = deg.device(backend).array
    views = VIEWS[view](q, put), VIEWS[view](k, put)
    ops.qk_norm(*views, put(w), put(w))
    for got, want in zip(views, call(ops.qk_norm, backend, q, k, w, w), strict=True):
        assert_same_bits(got.numpy(), want)


def test_heads_that_are_slices_of_one_projection(backend):
    fused, w = normal(5, 8, 32), normal(32)
    placed = deg.device(backend).array(fused)
    ops.qk_norm(placed[:, :4], placed[:, 4:6], w, w)
    want = np.concatenate([*call(ops.qk_norm, backend, fused[:, :4], fused[:, 4:6], w, w), fused[:, 6:]], 1)
    assert_same_bits(placed.numpy(), want)


@pytest.mark.parametrize("shift", [0, 1, 40])
def test_an_output_over_an_input(shift, backend):
    x, w = normal(120, 64), normal(64, 64)
    placed = deg.device(backend).array(x)
    try:
        ops.linear(placed[:80], w, y=placed[shift : shift + 80])
    except deg.ArgumentError:
        assert_same_bits(placed.numpy(), x)
    else:
        assert_same_bits(placed.numpy()[shift : shift + 80], call(ops.linear, backend, x[:80], w))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("kv_retain", dict(B=2, H=3, CAP=10, D=64)),
        ("kv_update", dict(B=2, L=2, H=3, CAP=10, D=64, pos=[4, 9], T="f16")),
        ("causal_conv_silu", dict(B=2, L=1, D=40, K=4)),
        ("selective_scan", dict(B=2, L=3, D=40, N=16)),
        ("fork_delta_rule", dict(B=2, L=2, H=2, HV=4, K=32, V=24, N=2, h0_idx=[0, 1])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_output_that_reuses_its_input(name, case, backend):
    trial, device = trial_of(ops[name], **case), deg.device(backend)
    placed = {key: device.array(x) if isinstance(x, np.ndarray) else x for key, x in trial.arguments.items()}
    placed |= {key: placed[one.reuses] for key, one in trial.spec.parameters.items() if one.reuses}
    trial.kernel(**placed)
    for key, want in checking.run(trial.kernel, trial.spec, trial.arguments, backend).items():
        assert_same_bits(placed[key].numpy(), want, key)


def test_a_fork_in_place_is_refused(backend):
    arguments = trial_of(ops.fork_delta_rule, B=2, L=2, H=2, HV=4, K=32, V=24, N=2, h0_idx=[0, 0]).arguments
    before = arguments["h0"].copy()
    with pytest.raises(deg.ArgumentError, match="h0_idx"):
        ops.fork_delta_rule(**arguments | {"store": arguments["h0"]}, backend=backend)
    assert_same_bits(arguments["h0"], before)


def test_one_shape_with_other_types_and_options(backend):
    device = deg.device(backend)
    for dtype, weight, eps in [(F32, None, 0), (F16, None, 0), (BF16, None, 0), (BF16, BF16, 0), (BF16, F32, 9)] * 2:
        x = normal(5, 96, dtype=dtype)
        given = [x] if weight is None else [x, normal(96, dtype=weight)]
        got = ops.rms_norm(*map(device.array, given), eps=eps).numpy()
        assert_close(got, x / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True) + eps) * [*given, 1][1])


def test_an_edited_spec(backend, tmp_path):
    path, x = tmp_path / "scale.deg", normal(8)
    for factor in (2, 4):  # in a helper, so that the kernel's own text stays the same
        helper = f"def scaled(v):\n    return v * {factor}\n"
        path.write_text(f"{helper}@kernel\ndef scale(x: T[N], *, y: out(T[N])):\n    y[n] = scaled(x[n])\n")
        assert_same_bits(deg.load(path).scale(x, backend=backend), x * factor)


def test_more_rows_than_a_grid_has_groups(backend):
    x = normal(65537, 4)
    assert_close(call(ops.rms_norm, backend, x), x / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True) + 1e-6))


@pytest.mark.parametrize("name", [pytest.param("triton", marks=pytest.mark.gpu), "vulkan", "webgpu"])
def test_65536_recurrences(name):
    """In place, so that a row that ran twice would show."""
    trial = trial_of(ops.fork_delta_rule, B=2048, L=1, H=1, HV=32, K=2, V=2, N=2048)
    trial.arguments["h0_idx"].sort()
    placed = {key: deg.device(name).array(value) for key, value in trial.arguments.items()}
    ops.fork_delta_rule(**placed | {"store": placed["h0"]})
    trial.error_of({"o": placed["o"].numpy(), "store": placed["h0"].numpy()})


@pytest.mark.gpu
def test_a_tensor_of_more_than_2_31_elements(compiled_backend):
    device, rows = deg.device(compiled_backend), 2**21 + 8
    tail = normal(16, 1024, dtype=F16)
    try:
        table = device.zeros((rows, 1024), "f16")
        table[-16:].write(tail)
        gathered = ops.embedding(table, device.array(ints(rows - 1, 7, rows - 16))).numpy()
        normalised = ops.rms_norm(table)[-16:].numpy()
        logits = ops.linear(device.array(tail[:2]), table)[:, -16:].numpy()
    except deg.BackendError as error:
        assert compiled_backend != "triton"
        assert "limit" in str(error)
    else:
        assert_same_bits(gathered, np.stack([tail[-1], np.zeros(1024, F16), tail[0]]))
        assert_close(normalised, ops.rms_norm(tail, backend="reference"))
        assert_close(logits, ops.linear(tail[:2], tail, backend="reference"))


@pytest.mark.parametrize("name", [pytest.param("vulkan", marks=pytest.mark.gpu), "webgpu"])
def test_a_vocabulary_larger_than_a_binding(name):
    device = adjusted(name, binding_bytes=2**27)
    distinct, x = normal(1187, 1024, dtype=F16), normal(1, 1024, dtype=F16) / 32
    table = device.array(np.tile(distinct, (128, 1)))  # 297 MiB
    ids = ints(0, 65535, 65536, 131071, 131072, 151935)
    assert_same_bits(ops.embedding(table, device.array(ids)).numpy(), distinct[ids % 1187])
    logits = ops.linear(device.array(x), table).numpy().reshape(128, 1187)
    assert_close(logits, x.astype(float) @ distinct.astype(float).T)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("rms_norm", dict(R=101, C=100, T="f16")),
        ("linear_small", dict(M=3, N=101, K=100)),
        ("kv_append", dict(B=2, L=2, H=3, CAP=19, D=40, pos=[0, 17])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_that_straddle_bindings(name, case, shader_backend):
    trial = trial_of(ops[name], **case)
    pieces = call(trial.kernel, adjusted(shader_backend, binding_bytes=2**14), **trial.arguments)
    assert_same_bits(np.array(pieces), np.array(call(trial.kernel, shader_backend, **trial.arguments)))


def test_what_needs_too_many_bindings_names_the_limit(shader_backend):
    device = adjusted(shader_backend, binding_bytes=2**14, max_buffers=8)
    with pytest.raises(deg.BackendError, match="limit"):
        ops.embedding(normal(1024, 64), ints(0, 1000), backend=device)
