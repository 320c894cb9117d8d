"""The module's own behaviour: tensors, views, calls, graphs, memory and errors."""

import dataclasses
import json
import shlex
import shutil

import numpy as np
import pytest
from harness import Session, build, build_text, manifest_of
from host_samples import chained_length, chained_spec, host_samples
from support import BF16, F16

import deg
from deg.backends.build import manifest, profiles
from deg.commands.compile import compile_specs

SPEC = """
@kernel(batch=R)
@case(R=2, C=4)
@case(R=2, C=3, T=f16, W=f16)
def affine(x: T[*R, C], w: W[C] = 2, shift: f32 = C / 4, *, y: out(T[*R, C], reuses=x), top: out(f32[*R]) = None):
    assert shift < 100
    y[r, c] = x[r, c] * w[c] + shift
    top[r] = max(x[r, c] for c in C)

@kernel(batch=R)
@case(R=2)
def swap(a: inout(i32[R]), b: inout(i32[R])):
    a[r] = b[r]
    b[r] = a[r]

@kernel(batch=P)
@case(P=2, negate=False)
def lengths(starts: i32[P + 1], *, negate: bool, y: out(i32[P])):
    y[p] = (starts[p + 1] - starts[p]) * (-1 if negate else 1)

@kernel(batch=S, dynamic=[V])
@case(V=3, ids=[0])
@case(V=140000, ids=[0])
def pick(table: i32[V, 256], ids: i32[S], *, y: out(i32[S])):
    y[s] = table[ids[s], 255]

@kernel(batch=B, dynamic=[L])
@case(B=2, L=3)
def mix(x: f32[B, L], *, y: out(f32[B, L])):
    s: state(f32[B])
    for t in L:
        s[b] = s[B - 1 - b] + x[b, t]
        y[b, t] = s[b]

@kernel(batch=R)
@case(R=1, T=f32)
def größe(shared: T[R], class_: T[R] = 0.1, *, constructor: out(T[R])):
    "*/ </script><b>${x}</b>"
    constructor[r] = shared[r] + class_[r]
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("module"), SPEC)


@pytest.fixture(scope="module")
def js(open_session, module):
    return open_session(module)


def test_16_bit_types_round_to_nearest_even(js):
    numbers = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, -1e-7, 70000.0, 3.4e38, 0.1, -np.inf]
    for name, dtype in (("f16", F16), ("bf16", BF16)):
        with np.errstate(over="ignore"):
            want = np.array(numbers, np.float32).astype(dtype)
        script = f"""
            const x = deg.tensor(argument, [9], "{name}");
            const bits = new Uint16Array(await x.readBytes());
            return [[...bits], await values(deg.tensor(bits, [9], "{name}"))];
        """
        assert js.run(script, numbers) == [want.view(np.uint16).tolist(), want.astype(float).tolist()]


VIEWS = {
    "x.slice(1)": lambda x: x[1],
    "x.slice(null, [1, -1], -1)": lambda x: x[:, 1:-1, -1],
    "x.slice([null, null, -1], [0, 9, 2])": lambda x: x[::-1, 0:9:2],
    "x.slice(null, [2, 2])": lambda x: x[:, 2:2],
    "x.transpose()": lambda x: x.T,
    "x.slice(null, [1]).reshape([3, -1])": lambda x: x[:, 1:].reshape(3, -1),
    "x.reshape([3, 2, 2, 3, 3]).transpose()": lambda x: x.reshape(3, 2, 2, 3, 3).T,
}


@pytest.mark.parametrize("dtype", ["f32", "bf16", "u8"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_and_written_as_in_numpy(js, view, dtype):
    x = np.arange(108).reshape(3, 4, 9)
    before = VIEWS[view](x).ravel().tolist()
    VIEWS[view](x)[...] += 120
    script = f"""
        const x = counting([3, 4, 9], "{dtype}"), view = {view}, before = await values(view);
        view.write(before.map((value) => value + 120));
        return [view.shape, before, await values(x)];
    """
    assert js.run(script) == [list(VIEWS[view](x).shape), before, x.ravel().tolist()]


@pytest.mark.parametrize(
    ("script", "want"),
    [
        ("values(deg.ops.affine(counting([4])))", [1, 3, 5, 7]),
        ("values(deg.ops.affine(counting([4], 'bf16'), null, { shift: -1 }))", [-1, 1, 3, 5]),
        ("values(deg.ops.affine(counting([4]), { w: counting([4]), shift: 0 }))", [0, 1, 4, 9]),
        ("values(deg.ops.affine(counting([2, 1, 4]), { top: true })[1])", [3, 7]),
        ("deg.ops.affine(counting([2, 1, 4]), { top: true }).map((one) => one.shape)", [[2, 1, 4], [2, 1]]),
        ("values(deg.ops.affine(counting([0, 4])))", []),
        ("values(deg.ops.affine(counting([4, 2]).transpose()))", [1, 5, 9, 13, 3, 7, 11, 15]),
        ("values(deg.ops.affine(counting([9]).slice([1, 5])))", [3, 5, 7, 9]),
        ("values(deg.ops.affine(counting([80, 4]).slice(77)))", [617, 619, 621, 623]),
        ("values(deg.ops.lengths(deg.tensor(new Int32Array([0, 3, 7]), [3]), { negate: true }))", [-3, -4]),
        ("values(deg.ops.mix(counting([2, 3])))", [0, 4, 6, 3, 4, 9]),
        ("values(deg.ops.größe(counting([1])))", [float(np.float32(0.1))]),
    ],
)
def test_calls(js, script, want):
    assert js.run(f"return {script}") == want


@pytest.mark.parametrize(
    ("call", "want"),
    [
        ("affine(x, { y: x })", [1, 3, 5, 7, 9, 11, 13, 15]),
        ("affine(x.slice(0), { y: x.slice(1) })", [0, 1, 2, 3, 1, 3, 5, 7]),
        ("affine(x.reshape([8]).slice([0, 4]), { y: x.reshape([8]).slice([1, 5]) })", [0, 1, 3, 5, 7, 5, 6, 7]),
        ("affine(x, { y: x.slice([null, null, -1]) })", [9, 11, 13, 15, 1, 3, 5, 7]),
        ("affine(x, x.slice(0), { y: x })", [1, 2, 5, 10, 1, 6, 13, 22]),
    ],
)
def test_an_output_that_shares_memory_gets_the_out_of_place_result(js, call, want):
    assert js.run(f"const x = counting([2, 4]); deg.ops.{call}; return values(x)") == want


@pytest.mark.parametrize("length", [3, 64])
def test_two_written_views_of_one_buffer(js, length):
    script = "const x = counting([2, argument], 'i32'); deg.ops.swap(x.slice(0), x.slice(1)); return values(x)"
    assert js.run(script, length) == np.arange(2 * length).reshape(2, -1)[::-1].ravel().tolist()


def test_16_bit_neighbours_in_a_word_are_untouched(js):
    script = (
        "const y = counting([3, 3], 'f16'); deg.ops.affine(counting([3], 'f16'), { y: y.slice(1) }); return values(y)"
    )
    assert js.run(script) == [0, 1, 2, 0.75, 2.75, 4.75, 6, 7, 8]


def test_more_workgroups_than_one_axis_of_the_grid_takes(js):
    script = """
        const device = await newDevice();
        Object.defineProperty(device.limits, "maxComputeWorkgroupsPerDimension", { value: 7 });
        const narrow = await load({ device });
        const y = await narrow.ops.affine(counting([9001, 4], "f32", narrow)).read();
        return y.filter((value, place) => value === 2 * place + 1).length;
    """
    assert js.run(script) == 9001 * 4


def test_a_tensor_over_the_binding_limit_is_bound_in_pieces_or_refused(js):
    js.run("globalThis.table = deg.zeros([140000, 256], 'i32')")
    script = """
        for (const row of argument) table.slice(row, [255]).write([row]);
        return values(deg.ops.pick(table, deg.tensor(argument, [4], "i32")));
    """
    assert js.run(script, [5, 131071, 131072, 139999]) == [5, 131071, 131072, 139999]
    message = js.error("deg.ops.lengths(table.reshape([-1]), { negate: false, y: table.reshape([-1]).slice([1]) })")
    assert "maxStorageBufferBindingSize of 128 MiB" in message and "--set P=35839999" in message
    assert "maxBufferSize, 256 MiB" in js.error("table.free(); deg.zeros([2 ** 27])")


def test_work_keeps_its_order_while_shaders_compile(js):
    script = """
        const cold = await load({ device: deg.device });
        const data = new Float32Array([1, 1, 1, 1]), x = cold.tensor(data, [4]);
        const first = cold.ops.affine(x);
        x.write(data.fill(2));
        data.fill(9);
        const second = cold.ops.affine(x);
        x.free();
        cold.zeros([4]);
        return [await values(first), await values(second)];
    """
    assert js.run(script) == [[3] * 4, [5] * 4]


def test_warm_calls_and_replays_create_nothing(js):
    script = """
        const own = await load({ device: await newDevice() }), x = counting([4, 2], "f32", own).transpose();
        const graph = own.record(() => own.ops.affine(own.ops.affine(x)));
        own.ops.affine(x).free();
        await own.synchronize();
        const calls = spy(own.device, "createBuffer", "createShaderModule", "createComputePipelineAsync");
        for (let count = 0; count < 50; count++) own.ops.affine(x).free();
        const replays = [spy(own.device, "createBindGroup"), spy(own.device.queue, "submit")];
        for (let count = 0; count < 3; count++) graph.replay();
        return Object.assign({}, calls, ...replays);
    """
    created = dict.fromkeys(["createBuffer", "createShaderModule", "createComputePipelineAsync", "createBindGroup"], 0)
    assert js.run(script) == created | {"submit": 3}


def test_a_graph_runs_nothing_until_replayed_and_keeps_its_tensors(js):
    script = """
        const x = counting([4]), w = counting([4]);
        const graph = deg.record(() => deg.ops.affine(x, w, { y: x }));
        const before = await values(x);
        w.free();
        deg.zeros([4]);
        graph.replay();
        graph.replay();
        return [before, await values(x)];
    """
    assert js.run(script) == [[0, 1, 2, 3], [1, 3, 11, 31]]


def test_a_wrapped_buffer_is_used_in_place_and_never_destroyed(js):
    script = """
        const buffer = deg.device.createBuffer({ size: 20, usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC });
        const y = deg.tensor(buffer, [2], "i32", 12);
        deg.ops.lengths(deg.tensor([1, 5, 7], [3], "i32"), { negate: false, y });
        y.free();
        deg.trim();
        return values(deg.tensor(buffer, [5], "i32"));
    """
    assert js.run(script) == [0, 0, 0, 4, 2]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("deg.ops.affine(x, counting([5]))", "affine: `w` should have the shape [C] = [4] (C from `x`), but has [5]"),
        ("deg.ops.affine(x, x)", "`w` should have the shape [C], but has [2, 4]"),
        ("deg.ops.affine(x, { y: counting([2, 4], 'f16') })", "`y` should be f32, like `x`, but is f16"),
        ("deg.ops.affine(x, { y: counting([1, 2, 4]) })", "the leading axes [2], like `x`, but has [1, 2]"),
        ("deg.ops.affine(counting([4], 'i32'))", "`x` should be f32, f16, bf16, e4m3 or e5m2, but is i32"),
        (
            "deg.ops.affine(new Float32Array(4))",
            "`x` should be a tensor of T[*R, C], but is an instance of Float32Array",
        ),
        ("deg.ops.affine()", "`x` is missing"),
        ("deg.ops.affine(x, null, 3)", "it takes at most 2 tensors (x, w)"),
        ("deg.ops.affine(x, { shfit: 1 })", "it has no parameter `shfit`"),
        ("deg.ops.affine(x, { x })", "`x` is given twice"),
        ("deg.ops.affine(x, { shift: '1' })", '`shift` should be a number, but is "1"'),
        ("deg.ops.affine(x, { shift: 100 })", "it needs `shift < 100`"),
        ("deg.ops.affine(counting([5]))", "--add -k affine --set C=5 --set T=f32"),
        ("deg.ops.lengths(counting([0], 'i32'), { negate: true })", "[P + 1] = [1], but has [0]"),
        ("const a = counting([2], 'i32'); deg.ops.swap(a, a)", "`a` and `b` are both written"),
        ("x.free(); deg.ops.affine(x)", "`x` has been freed"),
        ("const view = x.slice(0); x.free(); await view.read()", "has been freed"),
        ("deg.tensor([1, 2, 3], [4])", "the tensor has 4 elements of f32, and the data has 3"),
        ("deg.tensor([1.5], [1], 'i32')", "the data holds 1.5, which is not a value of i32"),
        ("deg.tensor(new BigInt64Array([2n ** 32n + 5n]), [1])", "holds 4294967301, which is not a value of i32"),
        ("deg.scope(async () => {})", "not async"),
        ("deg.tensor([[1]], [1])", "the data holds an instance of Array"),
        ("deg.zeros([2, -1])", "a shape is an array of whole numbers"),
        ("deg.zeros([1], 'float32')", "a dtype is one of f32,"),
        ("x.reshape([3, -1])", "cannot take the shape [3, -1]"),
        ("x.transpose().reshape([8])", "copy() it first"),
        ("x.slice(2)", "index 2 is out of range"),
        ("deg.tensor(deg.device.createBuffer({ size: 16, usage: 8 }), [4])", "needs GPUBufferUsage.STORAGE"),
        ("deg.tensor(deg.device.createBuffer({ size: 16, usage: 128 }), [5])", "needs a buffer of 20 bytes"),
        ("await deg.record(() => deg.ops.affine(x)).result.read()", "has not been replayed yet"),
        ("await deg.ops.affine(deg.record(() => deg.ops.affine(x)).result).read()", "has not been replayed yet"),
        ("deg.record(async () => {})", "not async"),
        ("const graph = deg.record(() => {}); graph.free(); graph.replay()", "this graph has been freed"),
        ("await load(deg.device)", "load takes { device }"),
    ],
)
def test_a_bad_argument_is_named(js, script, message):
    error = js.error(f"const x = counting([2, 4]); {script}")
    assert error.startswith("ArgumentError: ") and message in error


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("deg.record(() => x.write([1, 2, 3, 4]))", "cannot write a tensor inside record()"),
        ("deg.record(() => deg.ops.affine(x)).encode(deg.device.createCommandEncoder())", "`await graph.ready()`"),
        ("const y = deg.ops.affine(x); deg.device.destroy(); await y.read()", "the GPU device was lost (destroyed)"),
        ("deg.device.destroy(); await deg.device.lost; deg.ops.affine(x)", "the GPU device was lost"),
        ("deg.device.destroy(); await deg.synchronize()", "the GPU device was lost"),
        ("x.buffer.destroy(); deg.ops.affine(x); await deg.synchronize()", "affine failed: validation error"),
    ],
)
def test_a_failure_of_the_device_is_thrown(js, script, message):
    error = js.error(f"const deg = await load({{ device: await newDevice() }}), x = deg.zeros([4]); {script}")
    assert error.startswith("BackendError: ") and message in error


def test_a_failure_stays_with_what_depends_on_it(js):
    script = """
        const deg = await load({ device: await newDevice() }), x = deg.zeros([4]);
        x.buffer.destroy();
        const failed = deg.ops.affine(x), derived = deg.ops.affine(failed), other = deg.ops.affine(deg.zeros([4]));
        const reads = await Promise.allSettled([failed, failed, derived, other].map(values));
        return reads.map(({ value, reason }) => value ?? reason.name);
    """
    assert js.run(script) == ["BackendError"] * 3 + [[1] * 4]


@pytest.mark.parametrize(
    ("again", "ends"),
    [
        ("deg.ops.affine(x, { y })", True),
        ("deg.ops.affine(x.reshape([2, 4]), { y: y.slice([null, null, -1]) })", True),
        ("deg.record(() => deg.ops.affine(x, { y })).replay()", True),
        ("y.write(Array(8).fill(1))", True),
        ("y.transpose().write(Array(8).fill(1))", True),
        ("y.slice(0).write([1, 1, 1, 1])", False),
        ("deg.ops.affine(x.slice(0), { y: y.slice(0) })", False),
        ("deg.ops.affine(y, { y })", False),
        ("deg.ops.affine(x, y.slice(0), { y })", False),
        ("deg.ops.affine(broken, { y })", False),
        ("deg.record(() => deg.ops.affine(deg.ops.affine(y), { y })).replay()", False),
    ],
)
def test_a_failure_ends_when_its_tensor_is_wholly_replaced(js, again, ends):
    script = f"""
        const [broken, x, y] = [0, 1, 2].map(() => deg.zeros([2, 4]));
        broken.buffer.destroy();
        deg.ops.affine(broken, {{ y }});
        await deg.synchronize().catch(() => {{}});
        {again};
        const found = await values(y).catch((error) => error.name);
        await deg.synchronize().catch(() => {{}});
        return found;
    """
    assert js.run(script) == ([1] * 8 if ends else "BackendError")


@pytest.mark.parametrize(
    ("data", "want"),
    [
        ("new Uint32Array([16777217])", ["i32", 16777217]),
        ("new Uint32Array([2 ** 31 + 1])", ["i32", 1 - 2**31]),
        ("new Int16Array([-3])", ["i32", -3]),
        ("new Uint16Array([65535])", ["i32", 65535]),
        ("new Uint8ClampedArray([255])", ["u8", 255]),
        ("new (class extends Int32Array {})([16777217])", ["i32", 16777217]),
        ("new BigInt64Array([-16777217n])", ["i32", -16777217]),
        ("new BigUint64Array([2n ** 31n - 1n])", ["i32", 2**31 - 1]),
        ("[151935n]", ["i32", 151935]),
        ("new Float64Array([0.5])", ["f32", 0.5]),
    ],
)
def test_a_typed_array_of_integers_stays_integers(js, data, want):
    assert js.run(f"const x = deg.tensor({data}, [1]); return [x.dtype, ...(await values(x))]") == want


def test_64_bit_ids_pick_rows(js):
    script = """
        const ids = deg.tensor(new BigInt64Array([2n, 0n]), [2]), table = counting([3, 256], "i32");
        const first = await values(deg.ops.pick(table, ids));
        ids.write([1n, 2n]);
        return [first, await values(deg.ops.pick(table, ids)), await values(deg.tensor([3n, 0.5], [2], "f16"))];
    """
    assert js.run(script) == [[767, 255], [511, 767], [3, 0.5]]


def test_a_scope_frees_what_it_made_and_does_not_return(js):
    script = """
        const outside = counting([4]), made = {};
        const result = deg.scope(() => {
            made.inner = deg.scope(() => deg.ops.affine((made.data = counting([4]))));
            made.zeros = deg.zeros([4]);
            made.copy = outside.copy();
            made.viewed = deg.ops.affine(made.inner);
            made.recorded = (made.graph = deg.record(() => deg.ops.affine(outside))).result;
            return { list: [new Map([[0, made.viewed.slice([1, 3])]])], graph: made.graph };
        });
        try {
            deg.scope(() => (made.thrown = counting([4])).reshape([5]));
        } catch {}
        made.graph.replay();
        delete made.graph;
        const read = async ([name, x]) => [name, await values(x).catch((error) => error.message)];
        return Object.fromEntries(await Promise.all(Object.entries({ ...made, outside }).map(read)));
    """
    freed = dict.fromkeys(["data", "inner", "zeros", "copy", "thrown"], "the tensor to read has been freed")
    assert js.run(script) == freed | {"viewed": [3, 7, 11, 15], "recorded": [1, 3, 5, 7], "outside": [0, 1, 2, 3]}


def test_scopes_reuse_their_memory_and_may_return_a_read(js):
    script = """
        const own = await load({ device: await newDevice() });
        const step = () => own.scope(() => own.ops.affine(own.ops.affine(counting([4], "f32", own))).read());
        await step();
        const calls = spy(own.device, "createBuffer"), results = [];
        for (let count = 0; count < 20; count++) results.push(String(await step()));
        return [[...new Set(results)], calls.createBuffer];
    """
    assert js.run(script) == [["3,7,11,15"], 20]  # each read has a buffer of its own


def test_zeros_inside_a_graph_is_cleared_once_and_a_copy_at_each_replay(js):
    script = """
        const graph = deg.record(() => {
            const both = [deg.zeros([4]), deg.zeros([4]).copy()];
            return both.map((x) => deg.ops.affine(x, { y: x }));
        });
        graph.replay();
        graph.replay();
        return Promise.all(graph.result.map(values));
    """
    assert js.run(script) == [[3] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("response", "message"), [({"status": 404}, "HTTP 404"), ({"body": "fn ("}, "compiling kernels/")]
)
def test_a_shader_that_fails_is_reported_and_tried_again(page, serve, module, response, message):
    js = Session(page, serve(module))
    page.route("**/*.wgsl", lambda route: route.fulfill(**response), times=1)
    assert message in js.error("await deg.ops.affine(counting([4])).read()")
    assert js.run("return values(deg.ops.affine(counting([4])))") == [1, 3, 5, 7]


def test_load_refuses_another_version_and_a_browser_without_webgpu(page, serve, module):
    js = Session(page, serve(module))
    page.route("**/manifest.json", lambda route: route.fulfill(json=manifest_of(module) | {"version": 99}), times=1)
    assert f"version 99 for wgsl, and this deg.js reads version {manifest.VERSION} or 2" in js.error("await load()")
    page.route("**/manifest.json", lambda route: route.fulfill(json=manifest_of(module) | {"kernels": None}), times=1)
    assert "BackendError: manifest.json is damaged" in js.error("await load()")
    assert "offers no adapter" in js.error("navigator.gpu.requestAdapter = async () => null; await load()")
    assert "BackendError: WebGPU is not available" in js.error("delete Navigator.prototype.gpu; await load()")


def test_a_build_for_a_target_runs_on_a_device_with_its_limits_and_refuses_another(page, serve, tmp_path):
    target = dataclasses.replace(deg.device("webgpu").target, shared_bytes=32768)
    (tmp_path / "gpu.json").write_text(json.dumps(profiles.describe({"webgpu": target})))
    module = build_text(tmp_path, SPEC, "-k", "affine", "--set", "T=f32", "--target", tmp_path / "gpu.json")
    with pytest.raises(Exception, match="needs a maxComputeWorkgroupStorageSize of 32768, but the device has 16384"):
        Session(page, serve(module))
    script = "async () => { const deg = await load(); return values(deg.ops.affine(counting([4], 'f32', deg))); }"
    assert page.evaluate(script) == [1, 3, 5, 7]


def test_the_command_in_the_error_builds_the_missing_variant_and_keeps_the_rest(open_session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = build_text(tmp_path, SPEC, "-k", "affine", "--set", "C=4", "--set", "T=f32")
    command = open_session(module).error("deg.ops.affine(counting([2], 'bf16'))").splitlines()[-1]
    compile_specs.main(shlex.split(command)[1:], standalone_mode=False)
    script = "return Promise.all([counting([2], 'bf16'), counting([4])].map((x) => values(deg.ops.affine(x))))"
    assert open_session(shutil.copytree(module, tmp_path / "uncached")).run(script) == [[0.5, 2.5], [1, 3, 5, 7]]


def test_a_trace_builds_what_python_ran(open_session, module, tmp_path):
    spec, x = module.parent / "test.deg", np.arange(12, dtype=np.float32).reshape(6, 2).T
    with deg.trace(tmp_path / "calls.json"):
        want = deg.load(spec).affine(x, backend="reference")
    js = open_session(build(tmp_path, spec, "--from", tmp_path / "calls.json"))
    assert js.run("return values(deg.ops.affine(counting([6, 2]).transpose()))") == want.ravel().tolist()
    assert "no variant was built" in js.error("deg.ops.affine(counting([6]), counting([6]))")


def test_a_long_chain_of_shared_constants_in_a_shape(open_session, tmp_path):
    js = open_session(build_text(tmp_path, chained_spec(150)))
    assert js.run("return values(deg.ops.chain(counting([5])))") == [chained_length(150, 5)] * chained_length(150, 5)


def test_every_operation_means_what_it_does_on_the_host(js):
    script = """
        const { evaluate } = await import("./module/expression.js");
        return argument.map(([tree, values]) => evaluate(tree, new Map(Object.entries(values))));
    """
    trees, values, want = zip(*host_samples(), strict=True)
    np.testing.assert_allclose(
        js.run(script, [list(pair) for pair in zip(trees, values, strict=True)]), want, rtol=1e-12
    )
