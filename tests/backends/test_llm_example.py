"""examples/llm, against transformers."""

import json
import re
import shutil
import subprocess
import sys

import chat
import numpy as np
import pytest
from checkpoint import DEFAULT_MODEL, Checkpoint
from click.testing import CliRunner
from model import Forks, Model
from small_llama import greedy, logits_of, save_small_llama
from support import ROOT

import deg


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its heads are SmolLM2's, so the test with real weights finds attention compiled."""
    folder = tmp_path_factory.mktemp("small")
    sizes = {"hidden_size": 72, "intermediate_size": 80, "num_attention_heads": 9, "num_key_value_heads": 3}
    theirs = save_small_llama(folder, head_dim=64, num_hidden_layers=1, **sizes)
    return Checkpoint(str(folder)), theirs


@pytest.fixture(scope="module")
def real():
    import torch
    import transformers

    checkpoint = Checkpoint(DEFAULT_MODEL)
    prompt = checkpoint.tokenizer.encode("The capital of France is").ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    tokens = greedy(theirs, prompt, 2)
    return checkpoint, prompt, tokens, logits_of(theirs, prompt + tokens[:-1])[-2:]


def load(backend, checkpoint):
    return Model(deg.device(backend), checkpoint.config, checkpoint.weights(), "f32")


def run(model, prompt, seeds, temperature, steps):
    """The tokens as [fork, step], and the logits as [fork, step, token]."""
    forks = Forks(model, prompt, seeds, temperature, steps)
    tokens, logits = zip(*[(step, forks.logits.numpy()) for step in forks], strict=True)
    return np.stack(tokens, 1), np.stack(logits, 1)


def assert_close(got, want):
    assert np.linalg.norm(got - want) <= 2e-5 * np.linalg.norm(want)


def test_each_fork_matches_transformers_and_has_the_same_bits_alone(backend, small):
    checkpoint, theirs = small
    model, words = load(backend, checkpoint), [5, 9, 33, 2, 61]
    prompt = model.read(words)
    tokens, logits = run(model, prompt, range(5), 1.0, 2)
    assert len(set(tokens[:, 0])) > 1
    for fork in range(5):
        assert_close(logits[fork], logits_of(theirs, words + tokens[fork, :-1].tolist())[-2:])
    alone_tokens, alone_logits = run(model, prompt, [4], 1.0, 2)
    assert alone_tokens[0].tolist() == tokens[4].tolist()
    assert alone_logits[0].tobytes() == logits[4].tobytes()


def test_a_prompt_of_one_token_has_an_empty_prefix(shader_backend, small):
    checkpoint, theirs = small
    model = load(shader_backend, checkpoint)
    assert_close(run(model, model.read([7]), [0], 0, 1)[1][0], logits_of(theirs, [7]))


def test_smollm2_gives_the_greedy_tokens_of_transformers(shader_backend, real):
    checkpoint, prompt, their_tokens, their_logits = real
    model = load(shader_backend, checkpoint)
    tokens, logits = run(model, model.read(prompt), [0], 0, 2)
    assert tokens[0].tolist() == their_tokens
    assert "Paris" in checkpoint.tokenizer.decode(their_tokens)
    assert_close(logits[0], their_logits)


def test_a_message_becomes_the_prompt_that_transformers_makes(real):
    import transformers

    checkpoint, message = real[0], "Größe {{ 12 }}?"
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    want = theirs.apply_chat_template([{"role": "user", "content": message}], add_generation_prompt=True)
    assert checkpoint.prompt(message) == want["input_ids"]


def test_the_command_prints_each_fork_and_the_speed_without_torch(small):
    checkpoint, theirs = small
    flags = ["--backend", "reference", "--dtype", "f32", "--forks", "2", "--tokens", "4", "--temperature", "0"]
    script = "import sys; sys.modules['torch'] = None; import chat; chat.main()"
    command = [sys.executable, "-c", script, "a cat", "--model", checkpoint.folder, *flags]
    result = subprocess.run(command, cwd=ROOT / "examples" / "llm", capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    answer = checkpoint.tokenizer.decode(greedy(theirs, checkpoint.prompt("a cat"), 4))
    assert answer.strip()
    assert result.stdout.count(f"│ {answer}") == 2
    assert "8 tokens in" in result.stdout


def test_the_example_in_the_manual(small, monkeypatch):
    monkeypatch.setenv("DEG_BACKEND", "reference")
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "models.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code.replace(DEFAULT_MODEL, str(small[0].folder)), names)
    assert len(set(names["answers"])) == 2


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("damage", "tokens", "message"),
    [
        (lambda folder: None, 64, "exceed the model's 64 positions"),
        (lambda folder: (folder / "model.safetensors").unlink(), 1, "holds no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), 1, "header"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), 1, "Tokenizer"),
        (lambda folder: edit_config(folder, model_type="gpt2"), 1, "model_type is 'llama', not 'gpt2'"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_type": "yarn"}), 1, "not 'yarn'"),
        (lambda folder: edit_config(folder, num_hidden_layers=2), 1, "has no 'model.layers.1."),
    ],
)
def test_the_command_names_what_is_wrong(small, tmp_path, damage, tokens, message):
    folder = shutil.copytree(small[0].folder, tmp_path / "model")
    damage(folder)
    result = CliRunner().invoke(chat.main, ["a", "--model", str(folder), "--backend", "reference", "--tokens", tokens])
    assert isinstance(result.exception, SystemExit)
    assert result.exit_code == 1
    assert message in result.output
