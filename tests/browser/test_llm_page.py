"""examples/llm's page, on small random models."""

import json
import shutil

import build_page
import numpy as np
import pytest
import vocabulary
from checkpoint import DEFAULT_MODEL, Checkpoint
from model import Forks, Model
from playwright.sync_api import expect
from small_llama import SENTENCEPIECE, TEXTS, as_gguf, gguf_vocabulary, greedy, quantised, rewrite, save_small

import deg

PATIENCE = 180_000


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """It serves a llama from a folder, and has the kernels for a quantised qwen3moe with biases."""
    folder = tmp_path_factory.mktemp("llm")
    theirs = save_small(folder / "llama", "llama", max_position_embeddings=20000)
    save_small(folder / "moe", "qwen3moe", attention_bias=True)
    quantised(as_gguf(folder / "moe"), folder / "own.gguf")
    flags = ["--model", folder / "llama", "--also", folder / "own.gguf", "-o", folder / "site"]
    build_page.main(list(map(str, flags)), standalone_mode=False)
    return folder, theirs


def wait_for(page, text):
    expect(page.locator("#status")).to_contain_text(text, timeout=PATIENCE)


def generate(page, **fields):
    for name, value in fields.items():
        page.fill(f"#{name}", str(value))
    page.click("#go", timeout=PATIENCE)
    expect(page.locator("#go")).to_be_enabled(timeout=PATIENCE)
    return page.locator("#answers p").all_text_contents()


def shown(checkpoint, tokens):
    """The page holds back a last character that is not whole."""
    return checkpoint.tokenizer.decode(tokens).rstrip("\ufffd")


def test_the_forks_stream_the_right_tokens_and_stop_ends_a_long_prompt(page, serve, site):
    """All that generates is in one page, since compiling its shaders takes most of the time."""
    folder, theirs = site
    checkpoint, message = Checkpoint(folder / "llama"), "Größe 12, " * 6
    assert len(checkpoint.prompt(message)) > 70
    page.goto(serve(folder / "site") + "/")
    want = shown(checkpoint, greedy(theirs, checkpoint.prompt(message), 6))
    answers = generate(page, message=message, forks=2, tokens=6, temperature=0)
    assert len(want) >= 4 and [answer.rstrip("\ufffd") for answer in answers] == [want] * 2
    wait_for(page, "12 tokens")
    assert generate(page, temperature=2, topK=1) == answers
    assert len(set(generate(page, message="a", forks=8, topK=0))) > 1

    page.evaluate("""() => {
        const create = GPUDevice.prototype.createBuffer;
        window.made = 0;
        GPUDevice.prototype.createBuffer = function (how) { made += how.size; return create.call(this, how); };
        const status = document.getElementById("status");
        window.reports = 0;
        const stop = () => document.getElementById("stop").click();
        const onReport = () => status.textContent.endsWith("%") && ++reports === 3 && stop();
        new MutationObserver(onReport).observe(status, { childList: true });
    }""")
    page.fill("#message", "1" * 16000)
    page.click("#go")
    wait_for(page, "Stopped")
    assert page.evaluate("reports") <= 4
    cache_bytes = 16000 * 2 * 2 * 64 * 4
    assert cache_bytes < page.evaluate("made") < 3 * cache_bytes
    generate(page, message="1" * 20000)
    wait_for(page, "20000 positions")

    page.set_input_files("#file", folder / "own.gguf")
    expect(page.locator("#name")).to_have_text("own.gguf on deg", timeout=PATIENCE)
    own = Checkpoint(folder / "own.gguf")
    model = Model(deg.device("reference"), own.config, own.weights(), "f32")
    want = shown(own, [token for [token] in Forks(model, own.prompt("a cat"), [0], 0, 6)])
    [answer] = generate(page, message="a cat", forks=1, tokens=6, temperature=0)
    assert len(want) >= 4 and answer.rstrip("\ufffd") == want


def test_both_models_are_cached_and_a_bad_file_is_named(page, serve, site, tmp_path):
    folder, fetched = site[0], []
    page.on("request", lambda request: request.url.endswith(".gguf") and fetched.append(request.url))
    page.goto(serve(folder / "site") + "/")
    wait_for(page, "Ready")
    for action, name in [
        (lambda: page.set_input_files("#file", as_gguf(folder / "llama")), "llama.gguf"),
        (lambda: page.reload(timeout=PATIENCE), "llama.gguf"),
        (lambda: page.click("#forget"), "llama"),
    ]:
        action()
        expect(page.locator("#name")).to_have_text(f"{name} on deg", timeout=PATIENCE)
        wait_for(page, "Ready")
    assert len(fetched) == 1

    (tmp_path / "cut.gguf").write_bytes((folder / "own.gguf").read_bytes()[:-99])
    for path, message in [
        (tmp_path / "cut.gguf", "cut.gguf is cut short"),
        (folder / "site" / "page.js", "page.js is not a GGUF file"),
        (rewrite(folder / "moe.gguf", tmp_path / "a.gguf", {"general.architecture": "<b>"}), "architecture is <b>"),
        (quantised(folder / "moe.gguf", tmp_path / "b.gguf", {"ffn_up_exps": "q5_0"}), "without the kernels"),
    ]:
        page.set_input_files("#file", path)
        wait_for(page, message)


@pytest.mark.parametrize(("data", "message"), [(b"cut", "has 3 bytes"), (None, "could not be fetched: HTTP 404")])
def test_a_cut_or_missing_download_is_an_error(page, serve, site, tmp_path, data, message):
    folder = shutil.copytree(site[0] / "site", tmp_path / "site")
    (folder / "model.gguf").write_bytes(data) if data else (folder / "model.gguf").unlink()
    page.goto(serve(folder) + "/")
    wait_for(page, f"model.gguf {message}")
    expect(page.locator("#go")).to_be_disabled()
    expect(page.locator("#progress")).to_be_hidden()


def test_other_formats_can_be_built_for(site, tmp_path, monkeypatch):
    monkeypatch.setattr(build_page, "FORMATS", ("q4_0", "q8_0"))
    calls = {}
    other = Checkpoint(quantised(as_gguf(site[0] / "llama"), tmp_path / "a.gguf", {"attn_q": "q4_0", "attn_k": "q4_0"}))
    own = Checkpoint(site[0] / "llama.gguf")
    for name, models in {"built": build_page.other_formats(own), "used": [(other.config, other.weights())]}.items():
        with deg.trace(tmp_path / name):
            for config, weights in models:
                build_page.trace(config, weights, "f16")
        calls[name] = {json.dumps(call) for call in json.loads((tmp_path / name).read_text())["calls"]}
    assert calls["used"] < calls["built"]


def test_the_tokenizer_agrees_with_pythons_and_takes_linear_time(page, serve, site):
    real = gguf_vocabulary(Checkpoint(DEFAULT_MODEL).tokenizer, "smollm")
    (site[0] / "site" / "real.json").write_text(json.dumps(real))
    page.goto(serve(site[0] / "site") + "/model.json")
    texts = [*TEXTS, "".join(np.random.default_rng(0).choice(list("abcet"), 3000))]
    for fields in [*({"pre": pre} for pre in ("smollm", "llama-bpe", "qwen2", "tekken")), SENTENCEPIECE]:
        found, growth = page.evaluate(
            """async ([fields, texts]) => {
                const { Tokenizer } = await import("./tokenizer.js");
                const get = async (url) => (await fetch(url)).json();
                const [real, site] = [await get("real.json"), await get("model.json")];
                const tokenizer = new Tokenizer({ ...real, ...fields }, site);
                const found = texts.map((text) => tokenizer.encode(text)).map((ids) => [ids, tokenizer.decode(ids)]);
                const { rank } = tokenizer;
                let count = 0;
                tokenizer.rank = (...pair) => (count++, rank(...pair));
                tokenizer.encode(texts.at(-1));
                return [found, count / texts.at(-1).length];
            }""",
            [fields, texts],
        )
        theirs = vocabulary.tokenizer_of(real | fields)
        assert found == [[ids, theirs.decode(ids)] for ids in (theirs.encode(text).ids for text in texts)]
        assert 0.9 < growth < 3
