"""How arguments are bound to a signature, and the full text of each refusal."""

import inspect
import pydoc
import subprocess
import sys

import numpy as np
import pytest
from support import BF16, F16, F32, load_text

import deg

ODD = """
    @kernel(dynamic=[N])
    def pad(x: f32[N], extra: i32 = 1, *, y: out(f32[N + extra])):
        y[i] = x[i]

    @kernel
    def fill(value: f32, *, y: out(T[N])):
        y[i] = value

    @kernel
    def unpack(q: u4[N], *, y: out(i32[N])):
        y[i] = q[i]

    @kernel
    def unpack_like(q: u4[N], like: f32[N], *, y: out(i32[N])):
        y[i] = q[i]

    @kernel
    def look_up(ids: i32[S], table: f32[V] = 7, *, y: out(f32[S])):
        y[s] = table[ids[s]]

    @kernel
    def narrow(x: f32[N], *, y: out(KIND[N]), KIND: dtype = f16):
        y[i] = x[i]

    @kernel
    def both(self: f32[N], *, first: out(f32[N]) = None, second: out(f32[N]), third: out(f32[N]) = None):
        first[i] = self[i] + 1
        second[i] = self[i] + 2
        third[i] = self[i] + 3
"""


@pytest.fixture(autouse=True)
def on_reference(monkeypatch):
    monkeypatch.setenv("DEG_BACKEND", "reference")


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


X, W, Q, K = ones(2, 3, 8), ones(8), ones(1, 2, 3, 4), ones(1, 5, 2, 4)
TENSOR = "a NumPy array, a torch tensor or a device array"

REFUSALS = [
    ("rms_norm", [], {}, "`x` is missing; it should be T[*R, C]"),
    ("rms_norm", [X, W, 1e-6, X], {}, "it takes at most 3 positional arguments (x, w, eps), but was given 4"),
    ("rms_norm", [X], {"esp": 1}, "it has no parameter `esp`. Did you mean `eps`?"),
    ("rms_norm", [X], {"x": X}, "`x` is given twice, by position and by name"),
    ("rms_norm", ["x"], {}, f"`x` should be {TENSOR} of T[*R, C], but is 'x'"),
    ("rms_norm", [X], {"y": True}, f"`y` should be {TENSOR} of T[*R, C], but is True"),
    ("rms_norm", [X.astype(float)], {}, "`x` should be f32, f16, bf16, e4m3 or e5m2, but is f64"),
    ("rms_norm", [X.astype(">f4")], {}, "`x` should be f32, f16, bf16, e4m3 or e5m2, but is >f4"),
    ("rms_norm", [X], {"y": X.astype(F16)}, "`y` should be f32, like `x`, but is f16"),
    ("rms_norm", [X, ones(7)], {}, "`w` should have the shape [C] = [8] (C from `x`), but has [7]"),
    ("rms_norm", [X, ones(1, 8)], {}, "`w` should have the shape [C], but has [1, 8]"),
    ("rms_norm", [ones()], {}, "`x` should have the shape [*R, C], but has []"),
    ("rms_norm", [X], {"y": ones(3, 2, 8)}, "`y` should have the leading axes [2, 3], like `x`, but has [3, 2]"),
    ("rms_norm", [X], {"eps": "small"}, "`eps` should be a number, but is 'small'"),
    ("rms_norm", [X], {"eps": W}, "`eps` should be a number, but is of type ndarray"),
    ("rms_norm", [X], {"eps": 10**5000}, "`eps` should be a number, but is a whole number of 16610 bits"),
    ("rms_norm", [np.ma.array(X)], {}, "`x` should be a plain array, but is a masked one; call `.filled()`"),
    ("rms_norm", [X], {"y": read_only(X.copy())}, "`y` is written, so it should be writable, but is read-only"),
    (
        "rms_norm", [X], {"y": np.lib.stride_tricks.as_strided(ones(8), X.shape, (0, 0, 4))},
        "`y` is written, so its elements should be distinct, but it is a broadcast view",
    ),
    (
        "rms_norm", [np.broadcast_to(W, (2**31, 8))], {},
        "R should be within the limit of 2,146,435,072, but is 2,147,483,648",
    ),
    ("qk_norm", [X, X, W, W], {}, "`q` and `k` are both written, so they should not overlap, but do"),
    ("attention", [Q, K, K], {}, "it needs `HQ % HK == 0`, but HQ = 3, HK = 2"),
    ("attention", [K, K, K], {"causal": "yes"}, "`causal` should be True or False, but is 'yes'"),
    ("advance", [ones(2, dtype=np.int32), 1.5], {}, "`by` should be a whole number that fits in 32 bits, but is 1.5"),
    ("advance", [[1, 2]], {}, f"`pos` should be {TENSOR} of i32[*R], but is of type list"),
    ("embedding", [X[0], W], {}, "`ids` should be i32, but is f32"),
    ("embedding", [X[0], [0.5]], {}, "`ids` should hold i32 values, but is a list of floats"),
    ("embedding", [X[0], [[0], []]], {}, "`ids` should be a rectangular list, but its rows differ in length"),
    ("embedding", [X[0], [None]], {}, "`ids` should be a list of numbers, but holds object"),
    (
        "causal_conv_silu", [X, ones(8, 2)], {"ACC": "double"},
        "`ACC` should be one of f32, f16, bf16, e4m3, e5m2, i32, u32, i16, u16, i8, u8, u4, bool, f64, but is 'double'",
    ),
    (
        "pad", [W, -9], {},
        "`y` would have the shape [N + extra] = [-1] (N from `x`), outside the limits of 0 and 2,146,435,072",
    ),
    ("fill", [1.0], {}, "no argument settles N, on which the shape of `y` depends; pass `y` as a tensor"),
    ("unpack", [W], {}, "`q` should be u4, packed in u8, but is f32"),
    ("unpack", [[300]], {}, "`q` should hold values from 0 to 255, but has others"),
    ("narrow", [W], {"y": W.copy()}, "`y` should be f16, like the parameter `KIND`, but is f32"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "args", "kwargs", "message"), REFUSALS, ids=[row[3][:50] for row in REFUSALS])
def test_a_refusal_names_the_argument_what_it_should_be_and_what_it_was(name, args, kwargs, message):
    kernel = deg.ops[name] if name in deg.ops else load_text(ODD)[name]
    with pytest.raises(deg.ArgumentError) as raised:
        kernel(*args, **kwargs)
    assert str(raised.value) == f"{name}: {message}"


def test_required_outputs_come_first_and_optional_tensors_are_filled_but_not_returned():
    both, x, third = load_text(ODD).both, np.zeros(1, F32), np.zeros(1, F32)
    assert both(self=x).tolist() == [2]
    assert [one.tolist() for one in both(x, third=True, first=True)] == [[2], [1], [3]]
    assert both(x, first=False, third=third).tolist() == [2]
    assert third.tolist() == [3]
    assert both(x, second=third) is third
    assert deg.ops.advance(np.zeros(2, np.int32)) is None


def test_leading_axes_may_be_none_or_many():
    assert deg.ops.linear(W, ones(5, 8)).shape == (5,)
    assert deg.ops.linear(ones(2, 0, 3, 8), ones(5, 8)).shape == (2, 0, 3, 5)
    assert deg.ops.embedding(X[0], np.array(1)).shape == (8,)


def test_shapes_follow_scalars_and_outputs():
    odd = load_text(ODD)
    assert odd.pad(ones(2), np.int64(2)).tolist() == [1, 1, 0, 0]
    assert odd.fill(3, y=np.zeros(2, BF16)).tolist() == [3, 3]


def test_u4_takes_its_width_from_another_tensor_if_there_is_one():
    odd, packed = load_text(ODD), np.array([0x21, 0x43], np.uint8)
    assert odd.unpack(packed).tolist() == [1, 2, 3, 4]
    assert odd.unpack_like(packed, ones(3)).tolist() == [1, 2, 3]


def test_an_absent_input_reads_as_its_constant_though_nothing_gives_its_size():
    assert load_text(ODD).look_up([0, 1000]).tolist() == [7, 7]


def test_a_dtype_parameter_takes_a_name_or_a_numpy_type():
    narrow = load_text(ODD).narrow
    assert [narrow(W, KIND=kind).dtype for kind in (None, "bf16", np.int8)] == [F16, BF16, np.int8]


def test_a_field_of_a_packed_record_is_an_argument_like_any_other():
    records = np.zeros(3, [("tag", "u1"), ("position", "i4")])
    deg.ops.advance(records["position"], 5)
    assert records.tolist() == [(0, 5)] * 3


def test_kernels_have_signatures_and_help():
    signature = "(x: T[*R, C], w: W[C] = None, eps: f32 = 1e-06, *, y: out(T[*R, C]) = None, backend=None)"
    assert str(inspect.signature(deg.ops.rms_norm)) == signature
    page = pydoc.render_doc(deg.ops.attention)
    assert all(part in page for part in ("causal: bool = False", deg.ops.attention.spec.doc, "D**-0.5", "`lse=True`"))
    assert "rms_norm" in dir(deg.ops)


def test_a_misspelt_kernel_or_backend_gets_the_nearest_name(monkeypatch):
    with pytest.raises(AttributeError, match=r"no kernel `rmsnorm`\. Did you mean `rms_norm`"):
        _ = deg.ops.rmsnorm
    with pytest.raises(deg.BackendError, match=r"but is 'vulcan'\. Did you mean `vulkan`"):
        deg.ops.rms_norm(X, backend="vulcan")
    monkeypatch.setenv("DEG_BACKEND", "cuda")
    with pytest.raises(deg.BackendError, match="DEG_BACKEND should be one of triton, vulkan, webgpu, reference"):
        deg.ops.rms_norm(X)


def test_the_reference_backend_imports_no_gpu_library_and_not_torch():
    script = """if True:
        import sys, numpy, deg
        deg.ops.rms_norm(numpy.ones(4, "f"))
        print({"torch", "triton", "wgpu", "vulkan"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
