"""Packed tensors in a browser."""

import shlex

import numpy as np
import pytest
from harness import build, build_text
from packed_samples import format_of, random_blocks
from support import ROOT

import deg

SPEC = """
@kernel(batch=N, dynamic=[K])
@case(N=3, K=512, W=q4_k)
@case(N=3, K=544, W=q5_0)
@case(N=3, K=128, W=three_bits)
@case(N=3, K=80, W=ternary)
def values(w: W[N, K], *, y: out(f32[N, K])):
    y[n, k] = w[n, k]
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("formats"), (ROOT / "tests/kernels/formats.deg").read_text() + SPEC)


@pytest.fixture(scope="module")
def js(open_session, module):
    return open_session(module)


@pytest.mark.parametrize(("name", "width"), [("q4_k", 512), ("q5_0", 544), ("three_bits", 128), ("ternary", 80)])
def test_rows_are_laid_out_as_in_python_and_read(js, name, width):
    data, want = random_blocks(name, 2, 3, width)
    script = """
        const [bytes, shape, name] = argument;
        const w = deg.packed(new Uint8Array([0, ...bytes]).subarray(1), shape, name);
        const views = [w.slice(1), w.slice(null, 2)].map((view) => values(deg.ops.values(view)));
        return [w.shape, [...new Uint8Array(await w.stored.readBytes())], ...(await Promise.all(views))];
    """
    shape, stored, dense, strided = js.run(script, [data.ravel().tolist(), want.shape, name])
    assert shape == [2, 3, width] and bytes(stored) == deg.packed(data, format_of(name)).data.tobytes()
    np.testing.assert_allclose([*dense, *strided], [*want[1].flat, *want[:, 2].flat], rtol=2e-7)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("deg.packed(bytes, [1, 512], 'q6_k')", 'lacks the format "q6_k"; it has q4_k, q5_0, three_bits, ternary'),
        ("deg.packed(bytes, [1, 512], 'constructor')", "lacks the format"),
        ("deg.packed(bytes, [2, 100], 'q4_k')", "[2, 100] are not whole blocks of q4_k, which take 144 bytes for 256"),
        ("deg.packed(bytes.subarray(1), [1, 512], 'q4_k')", "needs 288 bytes of blocks of q4_k"),
        ("deg.packed([...bytes], [1, 512], 'q4_k')", "an ArrayBuffer, not an instance of Array"),
        ("deg.ops.values(w, { y: w })", "`y` is written, and a packed tensor is read-only floats, but it is q4_k"),
        ("deg.ops.values(deg.zeros([1, 512]))", "no variant was built"),
        ("w.slice(0, [0, 256])", "only the leading axes"),
        ("w.free(); deg.ops.values(w)", "`w` has been freed"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(js, body, message):
    found = js.error(f"const bytes = new Uint8Array(288), w = deg.packed(bytes, [1, 512], 'Q4_K'); {body};")
    assert found.startswith("ArgumentError") and message in found


def test_the_command_in_an_error_builds_another_width(js, module, open_session, tmp_path):
    data, want = random_blocks("q5_0", 1, 128)
    call = f"return await values(deg.ops.values(deg.packed(new Uint8Array({data[0].tolist()}), [1, 128], 'q5_0')));"
    flags = shlex.split(js.error(call).partition("--add")[2])
    assert open_session(build(tmp_path, module.parent / "test.deg", *flags)).run(call) == want[0].tolist()


def test_the_page_checks_packed_cases(page, serve, module):
    page.goto(f"{serve(module)}/")
    page.wait_for_selector("body[data-done]")
    assert page.inner_text("#summary").startswith("4 of 4 cases passed")
    assert "w=q4_k" in page.inner_text("#cases")
