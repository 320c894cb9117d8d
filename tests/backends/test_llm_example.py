"""examples/llm's models against transformers, and its server against scoring."""

import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from checkpoint import DEFAULT_MODEL, Checkpoint
from model import Forks, Model
from server import Sampling, Server
from small_llama import KINDS, VOCABULARY, as_gguf, greedy, logits_of, logprobs_of, quantised, save_small
from support import COMPILED_BACKENDS, ROOT

import deg

TEXT = np.random.default_rng(0).integers(2, VOCABULARY, 90).tolist()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A function from a kind of model to its folder and transformers' model."""

    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp("small")
        return folder, save_small(folder, kind)

    return make


def load(backend, path, dtype="f32", order="few"):
    checkpoint = Checkpoint(path)
    return Model(deg.device(backend), checkpoint.config, checkpoint.weights(), dtype, order)


def assert_close(got, want, tolerance=2e-5):
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_scores_as_in_transformers(small, kind):
    folder, theirs = small(kind)
    assert_close(load("reference", folder).score(TEXT[:40], chunk=25), logprobs_of(theirs, TEXT[:40]))


@pytest.mark.parametrize("kind", ["llama", "llama with biases", "qwen2", "qwen3", "qwen3moe"])
def test_a_gguf_file_scores_as_in_transformers(small, kind):
    folder, theirs = small(kind)
    assert_close(load("reference", as_gguf(folder)).score(TEXT[:40]), logprobs_of(theirs, TEXT[:40]))


@pytest.mark.parametrize("kind", ["llama with biases", "qwen3moe"])
def test_a_product_in_parts_scores_as_in_transformers(small, kind, monkeypatch):
    monkeypatch.setattr("layers.parts_for", lambda columns, depth: 4)
    folder, theirs = small(kind)
    assert_close(load("reference", folder, order="many").score(TEXT[:9]), logprobs_of(theirs, TEXT[:9]))


def test_a_fused_swiglu_has_the_bits_of_its_two_calls(small, tmp_path, monkeypatch):
    formats = dict.fromkeys(("ffn_gate", "ffn_up"), "q8_0")
    model = load("reference", quantised(as_gguf(small("llama")[0]), tmp_path / "q.gguf", formats), "f16", "many")
    want = model.score(TEXT[:9])
    monkeypatch.setattr(Model, "_fuses", lambda self, rows: True)
    monkeypatch.delattr("layers.own.silu_gate")
    assert model.score(TEXT[:9]).tobytes() == want.tobytes()


def test_experts_may_be_stored_together(small, tmp_path):
    theirs = small("qwen3moe")[1]
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert b"gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert_close(load("reference", tmp_path).score(TEXT[:9]), logprobs_of(theirs, TEXT[:9]))


def test_qwen35_may_come_with_its_vision_tower(small, tmp_path):
    import transformers

    text = small("qwen3.5")[1]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    assert_close(load("reference", tmp_path).score(TEXT[:9]), logprobs_of(text, TEXT[:9]))


def serve(model, filters=True):
    """Requests that overlap: chunked prompts among decodes, forks, late arrivals, reused rows and pages."""
    server = Server(model, rows=3, context=64, pages=8, chunk=16)
    filtered = Sampling(7, 1.3, top_k=40, top_p=0.9, min_p=0.02) if filters else Sampling(7, 1.3)
    requests = server.submit(TEXT[:1], 11, Sampling(1, 1.0), stop=())
    server.step(), server.step(burst=1)
    requests += server.submit(TEXT[5:40], 3, Sampling(2, 1.0), filtered, Sampling(3, 1.0), stop=())
    requests += server.submit(TEXT[50:57], 2, Sampling(4, 0), stop=())
    list(server)
    assert [len(request.tokens) for request in requests] == [11, 3, 3, 3, 2]
    assert requests[1].pages[:2] == requests[3].pages[:2] and requests[1].tokens != requests[3].tokens
    assert sorted(server.free_pages) == list(range(8))
    return requests


def assert_scoring_equals_decoding(model, requests):
    for request in requests:
        scores = model.score(request.prompt + request.tokens)[len(request.prompt) - 1 :]
        assert scores.tobytes() == np.array(request.logprobs, np.float32).tobytes()


HERE = [
    ("vulkan", "llama", "many"),
    ("webgpu", "llama", "few"),
    ("vulkan", "qwen3.5", "many"),
    ("webgpu", "qwen3moe", "few"),
]
EVERY = [(b, k, o) for b in COMPILED_BACKENDS for k in ("llama", "qwen3moe", "qwen3.5") for o in ("many", "few")]


@pytest.mark.parametrize(
    ("name", "kind", "order"), [one if one in HERE else pytest.param(*one, marks=pytest.mark.gpu) for one in EVERY]
)
def test_scoring_alone_has_the_bits_of_decoding_in_company(small, tmp_path, name, kind, order):
    path = exact = small(kind)[0]
    if kind != "qwen3.5":
        path, exact = (quantised(as_gguf(path), tmp_path / f"{back}.gguf", back=back) for back in (False, True))
    model = load(name, path, "f16", order)
    assert_scoring_equals_decoding(model, serve(model, filters=(name, kind) == ("vulkan", "llama")))
    assert_close(model.score(TEXT[:17]), load("reference", exact).score(TEXT[:17]), 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["few", "many"])
def test_scoring_has_the_bits_of_decoding_at_a_models_sizes(compiled_backend, tmp_path, order):
    """Steps take every tile from 1 row to 512, and the longest prompt takes several chunks of keys."""
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 128}
    save_small(tmp_path / "wide", "llama", **sizes)
    model = load(compiled_backend, quantised(as_gguf(tmp_path / "wide"), tmp_path / "q.gguf"), "f16", order)
    server, requests = Server(model, rows=48, context=1400), []
    for length, forks, most in [(1300, 40, 12), (1, 1, 60), (600, 3, 30), (17, 9, 20)]:
        requests += server.submit((TEXT * 15)[:length], most, *map(Sampling, range(forks)), stop=())[:2]
    list(server)
    assert_scoring_equals_decoding(model, requests)


def test_triton_scores_with_the_bits_of_decoding(small):
    folder, theirs = small("qwen3")
    model = load("triton", folder)
    server = Server(model, rows=2, context=8, chunk=3)
    requests = server.submit(TEXT[:1], 3, Sampling(1, 1.0), stop=()) + server.submit(TEXT[:4], 1, stop=())
    list(server)
    assert_scoring_equals_decoding(model, requests[:1])
    assert_close(requests[1].logprobs, logprobs_of(theirs, TEXT[:4] + requests[1].tokens)[-1:])


def test_a_request_draws_the_same_tokens_alone(small):
    model = load("reference", small("qwen3.5")[0])
    for request in serve(model)[:3]:
        server = Server(model, rows=1, context=40)
        [alone] = server.submit(request.prompt, request.most, request.sampling, stop=())
        list(server)
        assert (alone.tokens, alone.logprobs) == (request.tokens, request.logprobs)


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-3}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_best_token(small, limit):
    folder, theirs = small("qwen3")
    server = Server(load("reference", folder), rows=2, context=8)
    kept, free = server.submit(TEXT[:3], 3, Sampling(0, 2.0, **limit), Sampling(0, 2.0), stop=())
    list(server)
    assert kept.tokens == greedy(theirs, TEXT[:3], 3) != free.tokens


def test_a_stop_token_or_cancelling_ends_a_request_and_frees_its_pages(small):
    folder, theirs = small("qwen3")
    want = greedy(theirs, TEXT[:20], 3)
    server = Server(load("reference", folder), rows=1, context=32)
    dropped, stopped, never = server.submit(TEXT[:20], 9, *[Sampling(temperature=0)] * 3, stop=want[2:])
    while not dropped.tokens:
        server.step()
    server.cancel(dropped), server.cancel(never)
    list(server)
    assert (dropped.tokens, stopped.tokens, never.tokens) == (want[:1], want[: want.index(want[2]) + 1], [])
    assert dropped.done and stopped.done and len(server.free_pages) == 2
    for prompt, most, message in [([], 1, "has 0"), ([VOCABULARY], 1, "from 0 to 287"), (TEXT[:20], 14, "1 to 13")]:
        with pytest.raises(ValueError, match=message):
            server.submit(prompt, most)


def test_forks_go_in_step_and_match_transformers(small):
    folder, theirs = small("llama")
    model = load("reference", folder)
    forks = Forks(model, model.read(TEXT[:19]), range(3), 1.0, 2)
    steps = [(tokens, forks.logits.numpy()) for tokens in forks]
    assert len(steps) == 2 and len(set(steps[0][0])) > 1
    for fork, token in enumerate(steps[0][0]):
        assert_close(np.stack([one[1][fork] for one in steps]), logits_of(theirs, [*TEXT[:19], token])[-2:].numpy())


@pytest.mark.gpu
def test_smollm2_gives_the_greedy_tokens_of_transformers(compiled_backend):
    import transformers

    checkpoint = Checkpoint(DEFAULT_MODEL)
    prompt, model = checkpoint.prompt("What is the capital of France?"), load(compiled_backend, checkpoint.path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.path, dtype="float32")
    tokens = [token for [token] in Forks(model, model.read(prompt), [0], 0, 8)]
    assert tokens == greedy(theirs, prompt, 8)
    assert "Paris" in checkpoint.tokenizer.decode(tokens)


def test_the_command_answers_each_message_from_a_gguf_file_without_torch(small):
    folder, theirs = small("llama")
    flags = [
        "--backend",
        "reference",
        "--dtype",
        "f32",
        "--forks",
        "2",
        "--tokens",
        "3",
        "--top-k",
        "1",
        "--batch",
        "3",
    ]
    script = "import sys; sys.modules['torch'] = None; import chat; chat.main()"
    command = [sys.executable, "-c", script, "a cat", "the fox", "--model", as_gguf(folder), *flags]
    result = subprocess.run(command, cwd=ROOT / "examples" / "llm", capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    checkpoint = Checkpoint(folder)
    answers = [checkpoint.tokenizer.decode(greedy(theirs, checkpoint.prompt(text), 3)) for text in ("a cat", "the fox")]
    want = ["".join(filter(str.isprintable, answer)).strip() for answer in answers for _ in range(2)]
    assert all(want) and re.findall(r"│ *(.*?) *│", result.stdout) == want
    assert "12 tokens in" in result.stdout and "100%" in result.stderr


def test_the_examples_in_the_manual(small, monkeypatch):
    monkeypatch.setenv("DEG_BACKEND", "reference")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "models.md").read_text("utf-8"), re.DOTALL):
        exec(code.replace(DEFAULT_MODEL, str(small("llama")[0])), names)
    assert len(set(names["answers"])) == 2
