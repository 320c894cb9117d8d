"""examples/llm's page, on a small random model."""

import shutil

import build_page
import pytest
from checkpoint import DEFAULT_MODEL, Checkpoint
from playwright.sync_api import expect
from small_llama import greedy, save_small_llama

PATIENCE = 180_000

TEXTS = [
    "",
    "<|im_start|>user\nIt's 2024, and they'll've paid $1,234.50!<|im_end|>\n",
    "  two  spaces\t\ttabs \n\n\nlines   ",
    "Größe ½ ٣ 漢字 🐈‍⬛ e\u0301 \u00a0\u0085\ufeff x",
    "def f(x):\n    return x**2  # <|im_ 3 4",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Its folder, the checkpoint, and transformers' model."""
    folder = tmp_path_factory.mktemp("llm")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    theirs = save_small_llama(folder / "small", num_hidden_layers=2, **sizes)
    build_page.main(["--model", str(folder / "small"), "-o", str(folder / "site")], standalone_mode=False)
    return folder / "site", Checkpoint(str(folder / "small")), theirs


def generate(page, **fields):
    for name, value in fields.items():
        page.fill(f"#{name}", str(value))
    page.click("#go", timeout=PATIENCE)
    expect(page.locator("#go")).to_be_enabled(timeout=PATIENCE)
    return page.locator("#answers p").all_text_contents()


def test_the_forks_stream_the_tokens_of_transformers(page, serve, site):
    folder, checkpoint, theirs = site
    page.goto(serve(folder) + "/")
    want = checkpoint.tokenizer.decode(greedy(theirs, checkpoint.prompt("a grey cat"), 6))
    assert len(want) >= 6
    assert generate(page, message="a grey cat", forks=2, tokens=6, temperature=0) == [want] * 2
    expect(page.locator("#status")).to_contain_text("12 tokens")
    assert page.evaluate("progress.position") == 1
    assert len(set(generate(page, forks=8, temperature=2))) > 1
    generate(page, tokens=100)
    expect(page.locator("#status")).to_contain_text("64 positions")


def test_a_cut_download_is_an_error(page, serve, site, tmp_path):
    folder = shutil.copytree(site[0], tmp_path / "site")
    (folder / "model.safetensors").write_bytes(b"cut")
    page.goto(serve(folder) + "/")
    expect(page.locator("#status")).to_contain_text("model.safetensors has 3 bytes", timeout=PATIENCE)
    expect(page.locator("#go")).to_be_disabled()


def test_the_tokenizer_agrees_with_smollm2s(page, serve, site):
    real = Checkpoint(DEFAULT_MODEL)
    shutil.copyfile(real.folder / "tokenizer.json", site[0] / "real.json")
    page.goto(serve(site[0]) + "/model.json")
    found = page.evaluate(
        """async (texts) => {
            const { Tokenizer } = await import("./tokenizer.js");
            const tokenizer = new Tokenizer(await (await fetch("real.json")).json());
            return texts.map((text) => tokenizer.encode(text)).map((ids) => [ids, tokenizer.decode(ids)]);
        }""",
        TEXTS,
    )
    want = [real.tokenizer.encode(text).ids for text in TEXTS]
    assert found == [[ids, real.tokenizer.decode(ids)] for ids in want]
