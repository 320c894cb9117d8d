"""The module as its users get it: the manual's examples, the test page, a worker, a bundler and TypeScript."""

import base64
import json
import re
import shlex
import shutil

import pytest
from harness import HERE, build, build_text, node_tool
from support import ROOT, SPECS

from deg.commands.compile import compile_specs

MANUAL = (ROOT / "docs" / "browser.md").read_text(encoding="utf-8")

USE = """
    const deg = await load();
    const position = deg.tensor([1, 2], [2], "i32");
    deg.ops.advance(position, { by: 3 });
    const result = String(await position.read());
"""

LOOP = """
@kernel(batch=B, dynamic=[L])
@case(B=2, L=3)
def turn(x: f32[B, L], *, y: out(f32[B, L])):
    assert L < 100
    s: state(f32[B])
    for t in L:
        s[b] = s[B - 1 - b] + x[b, t]
        y[b, t] = s[b]
"""


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture
def app(tmp_path):
    """A folder with a small build in `generated/wgsl`, and a worker that uses it."""
    build(tmp_path / "generated", SPECS, "-k", "advance")
    worker = (
        f'import {{ load }} from "./generated/wgsl/deg.js"; onmessage = async () => {{ {USE} postMessage(result); }};'
    )
    (tmp_path / "worker.js").write_text(worker)
    main = f"""
        import {{ load }} from "./generated/wgsl/deg.js";
        const worker = new Worker(new URL("./worker.js", import.meta.url), {{ type: "module" }});
        worker.onmessage = async ({{ data }}) => {{
          {USE}
          document.body.textContent = `${{result}} and ${{data}}`;
        }};
        worker.postMessage(null);
    """
    (tmp_path / "main.js").write_text(main)
    (tmp_path / "index.html").write_text('<body><script type="module" src="./main.js"></script></body>')
    return tmp_path


def test_the_manual_leads_from_a_spec_to_a_result(page, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "geglu.deg").write_text(examples("python")[0])
    (tmp_path / "demo.html").write_text(examples("html")[0])
    compile_specs.main(shlex.split(examples("sh")[0].splitlines()[0])[1:], standalone_mode=False)
    page.goto(f"{serve(tmp_path)}/demo.html")
    shown = page.wait_for_selector("#result:not(:empty)").inner_text()
    assert f"shows `{shown}`" in MANUAL


def test_the_manuals_other_examples_run(open_session, library_module):
    js = open_session(library_module)
    js.run("console.assert = (holds) => { if (!holds) throw new Error('an example is wrong'); }")
    assert len(examples("js")) == 5
    for example in examples("js"):
        js.run(example)


def test_it_runs_from_a_static_server_in_a_page_and_a_worker_without_eval(page, serve, app):
    policy = '<meta http-equiv="Content-Security-Policy" content="default-src \'self\'">'
    (app / "index.html").write_text(policy + (app / "index.html").read_text())
    page.goto(f"{serve(app)}/")
    page.get_by_text("4,5 and 4,5").wait_for()


def test_it_runs_through_vite(page, serve, app):
    node_tool("vite", "build", "--base", "./", cwd=app)
    shutil.rmtree(app / "generated")
    page.goto(f"{serve(app / 'dist')}/")
    page.get_by_text("4,5 and 4,5").wait_for()


def test_the_module_and_its_declarations_pass_tsc(library_module, tmp_path):
    shutil.copytree(library_module, tmp_path / "wgsl", ignore=shutil.ignore_patterns("kernels"))
    shutil.copy(HERE / "usage.ts", tmp_path)
    options = {"strict": True, "checkJs": True, "noEmit": True, "target": "esnext", "module": "preserve"}
    options |= {"noUnusedLocals": True, "types": []}
    config = {"compilerOptions": options, "include": ["usage.ts", "wgsl/module/*", "wgsl/page/*.js"]}
    (tmp_path / "tsconfig.json").write_text(json.dumps(config))
    node_tool("tsc", cwd=tmp_path)


def test_the_declarations_have_every_field_of_every_manifest(tmp_path):
    """TypeScript refuses a literal with a field that its type lacks."""
    (tmp_path / "loop.deg").write_text(LOOP)
    specs = [ROOT / "tests/released/kernels.deg", tmp_path / "loop.deg"]
    flags = ["-b", "wgsl", "-b", "glsl", "-b", "triton", "-k", "scale", "-k", "turn", "--set", "T=f32", "-j1"]
    compile_specs.main([*map(str, specs), *flags, "-o", str(tmp_path)], standalone_mode=False)
    lines = [
        'import type { Manifest } from "./wgsl/module/manifest.js";',
        "type Some<T> = T extends [string, ...unknown[]] ? T",
        "  : T extends unknown[] ? { [K in keyof T]: Some<T[K]> }",
        "  : keyof T extends never ? T : { [K in keyof T]?: Some<T[K]> };",
    ]
    for backend in ("wgsl", "glsl", "triton"):
        kind = "Manifest" if backend == "wgsl" else "Some<Manifest>"
        lines.append(f"export const {backend}: {kind} = {(tmp_path / backend / 'manifest.json').read_text()};")
    (tmp_path / "fields.ts").write_text("\n".join(lines))
    node_tool("tsc", "--strict", "--noEmit", "--target", "esnext", "--module", "preserve", "fields.ts", cwd=tmp_path)


def test_the_page_checks_each_case_and_shows_specs_as_text(page, serve, tmp_path):
    spec = """
        @kernel(batch=R)
        @case(R=3, C=5000, low=-inf)
        @case(R=99999, C=5000, T=f32, low=0)
        def clip(x: T[R, C], low: f32, *, y: out(T[R, C])):
            "<img src=x onerror=alert(1)>"
            y[r, c] = max(x[r, c], low)

        @kernel
        @case(N=3)
        def twice(x: inout(i32[N])):
            x[n] = 2 * x[n]
    """
    module = build_text(tmp_path, spec)
    data = json.loads((module / "page/kernel1.json").read_text())
    data["cases"][0]["tensors"]["x"]["expected"] = base64.b64encode(bytes([1] * 12)).decode()
    (module / "page/kernel1.json").write_text(json.dumps(data))
    page.goto(f"{serve(module)}/")
    page.wait_for_selector("body[data-done]")
    assert page.inner_text("#summary") == "3 of 5 cases passed, 1 failed, 1 skipped"
    assert page.inner_text("#gpu").startswith("GPU: ")
    assert re.search(r"T=bf16 low=-inf\s+pass\s+exact\s+[\d.]+ [mµ]s", page.inner_text("#cases"))
    assert "<img src=x" in page.inner_text("#spec") and page.locator("img").count() == 0
    page.get_by_role("link", name="twice").click()
    page.locator("#wgsl", has_text="def twice").wait_for()
    assert "fail: x is not within 0" in page.inner_text("#cases")


LOSE_THE_DEVICE_ONCE = """
    const { createBindGroup } = GPUDevice.prototype;
    GPUDevice.prototype.createBindGroup = function (layout) {
        GPUDevice.prototype.createBindGroup = createBindGroup;
        this.destroy();
        return this.createBindGroup(layout);
    };
"""


@pytest.mark.parametrize("mishap", ["HTTP 404", "device was lost"])
def test_the_page_blames_only_the_case_that_failed(page, serve, tmp_path, mishap):
    module = build_text(tmp_path, "@kernel\n@case(N=3)\n@case(N=4)\ndef twice(x: inout(i32[N])):\n    x[n] = 2 * x[n]")
    if mishap == "HTTP 404":
        page.route("**/*N3*.wgsl", lambda route: route.fulfill(status=404))
    else:
        page.add_init_script(LOSE_THE_DEVICE_ONCE)
    page.goto(f"{serve(module)}/")
    page.wait_for_selector("body[data-done]")
    assert re.search(rf"N=3\s+fail: .*{mishap}.*\s+N=4\s+pass", page.inner_text("#cases"))


def test_the_page_says_when_there_is_no_webgpu(page, serve, app):
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(f"{serve(app)}/generated/wgsl/")
    page.wait_for_selector("body[data-done]")
    assert page.inner_text("#summary").startswith("WebGPU is not available")
    assert "def advance" in page.inner_text("#spec")
