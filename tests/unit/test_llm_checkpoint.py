"""How examples/llm reads tokenizers, templates and stop tokens, and what it says of a file that it cannot run."""

import json
import shutil
import struct
import tracemalloc

import chat
import numpy as np
import pytest
import vocabulary
import weights
from checkpoint import DEFAULT_MODEL, Checkpoint
from click.testing import CliRunner
from model import Model
from small_llama import SENTENCEPIECE, TEXTS, as_gguf, gguf_vocabulary, rewrite, save_small
from tokenizers import Tokenizer, processors

import deg


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    save_small(folder, "llama", max_position_embeddings=2**31 - 1)
    return folder, as_gguf(folder)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_smollm2s_vocabulary_in_gguf_gives_its_tokens():
    real = Checkpoint(DEFAULT_MODEL).tokenizer
    ours = vocabulary.tokenizer_of(gguf_vocabulary(real, "smollm"))
    for text in TEXTS:
        ids = real.encode(text).ids
        assert (ours.encode(text).ids, ours.decode(ids)) == (ids, real.decode(ids))


@pytest.mark.parametrize(
    ("text", "pieces"),
    [("abc", "<s> ▁a bc"), ("ab é", "<s> ▁ ab ▁ <0xC3> <0xA9>"), ("a</s>a", "<s> ▁a </s> ▁a")],
)
def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(text, pieces):
    tokenizer = vocabulary.tokenizer_of(SENTENCEPIECE)
    assert tokenizer.encode(text).tokens == pieces.split()
    assert tokenizer.decode(tokenizer.encode(text).ids) == text.replace("</s>", " ")


TEMPLATES = [
    None,
    "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% break %}{% endfor %}",
    "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=True) }} {{ tools is none }}",
    "{{ strftime_now('%Y') }}{% generation %}\n{{ messages[0].content }}{% endgeneration %}",
    [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ messages[0].content }}"}],
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_message_becomes_the_tokens_that_transformers_gives(folder, template):
    import transformers

    tokenizer, message = Tokenizer.from_file(str(folder / "tokenizer.json")), "Größe <{{ 12 }}>?"
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": {"__type": "AddedToken", "content": "<|im_start|>"}, "eos_token": "<|im_end|>"}
    edit(folder / "tokenizer_config.json", chat_template=template, **special)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    turn = [{"role": "user", "content": message}]
    want = (theirs.apply_chat_template(turn, add_generation_prompt=True) if template else theirs(message))["input_ids"]
    assert Checkpoint(folder).prompt(message) == want
    assert Checkpoint(as_gguf(folder)).prompt(message) == (want if want[0] == 0 else [0, *want])


def test_stop_tokens_come_from_every_place_that_names_them(folder, saved, tmp_path):
    edit(folder / "generation_config.json", eos_token_id=[7, 9])
    assert Checkpoint(folder).config.stop_tokens == (1, 7, 9)
    fields = {"tokenizer.ggml.eos_token_id": 5, "tokenizer.ggml.eot_token_id": 8}
    assert Checkpoint(rewrite(saved[1], tmp_path / "m.gguf", fields)).config.stop_tokens == (1, 5, 8)


def test_loading_holds_one_weight_at_a_time(tmp_path, monkeypatch):
    save_small(tmp_path / "deep", "llama", num_hidden_layers=24, hidden_size=128)
    device, seen = deg.device("webgpu"), []
    checkpoint = Checkpoint(as_gguf(tmp_path / "deep"))
    tracemalloc.start()
    model = Model(device, checkpoint.config, checkpoint.weights(), "f32", progress=seen.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(seen) == model.nbytes > 4 * peak


def test_a_device_that_does_not_know_its_size_is_tried():
    class Small:
        capacity, description, left = None, "a small GPU", 8

        def zeros(self, *_):
            self.left -= 1
            if self.left < 0:
                raise deg.BackendError("out of memory")

    weights.check_room(Small(), 10**9, 0)
    with pytest.raises(ValueError, match=r"has room for 1\.1 GB; try a smaller or more quantised model"):
        weights.check_room(Small(), 10**11, 0)


def refusal(path, monkeypatch, *flags):
    """What the command says, before it has copied any weight."""
    monkeypatch.setattr(weights.Loader, "read", None)
    result = CliRunner().invoke(chat.main, ["a", "--model", str(path), "--backend", "reference", *flags])
    assert isinstance(result.exception, SystemExit) and result.exit_code == 1, result.exception
    return result.output


def cut(path, count):
    path.write_bytes(path.read_bytes()[:count])


def configure(**fields):
    return lambda folder: edit(folder / "config.json", **fields)


def template(text):
    return lambda folder: edit(folder / "tokenizer_config.json", chat_template=text)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (configure(max_position_embeddings=64), "exceed the model's 64 positions"),
        (lambda folder: (folder / "model.safetensors").unlink(), "holds no model.safetensors"),
        (lambda folder: cut(folder / "model.safetensors", -9), "model.safetensors is damaged or cut short"),
        (lambda folder: cut(folder / "config.json", 9), "config.json is not a JSON object"),
        (lambda folder: cut(folder / "tokenizer.json", 1), "Tokenizer"),
        (configure(model_type="gpt2"), "not 'gpt2'"),
        (configure(rope_parameters={"rope_type": "yarn"}), "not 'yarn'"),
        (configure(num_hidden_layers=3), "has no 'model.layers.2."),
        (configure(num_hidden_layers=10**9), "layers should be a whole number from 1 to 1024"),
        (configure(intermediate_size=8), "should have the shape [8, 64], but has [96, 64]"),
        (configure(num_hidden_layers="4"), "wrong kind"),
        (configure(rms_norm_eps=None), "eps should be a positive number"),
        (template("{{ raise_exception('No system turn') }}"), "failed: No system turn"),
        (template("{{ ''.__class__.__mro__ }}"), "unsafe"),
    ],
)
def test_the_command_names_what_is_wrong_with_a_folder(folder, monkeypatch, damage, message):
    damage(folder)
    assert message in refusal(folder, monkeypatch)


def with_type(data, number):
    at = data.index(b"blk.0.ffn_up.weight") + len(b"blk.0.ffn_up.weight") + 20
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "cut short"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: b"", "empty file"),
        (lambda data: b"PK" + data, "magic"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:24] + struct.pack("<Q1sIIQ", 1, b"a", 9, 0, 2**60), "cut short"),
        (lambda data: with_type(data, 99), "unknown format 99"),
        (lambda data: with_type(data, 9), "'blk.0.ffn_up.weight' is in the format q8_1"),
        (lambda data: data.replace(b"blk.1.ffn_up.", b"blk.1.ffn_xy."), "would leave out: 'model.layers.1.ffn_xy"),
        ({"general.architecture": "mamba"}, "not 'mamba'"),
        ({"llama.block_count": None}, "has no 'block_count'"),
        ({"llama.rope.scaling.type": "yarn"}, "not 'yarn'"),
        ({"tokenizer.ggml.model": "none"}, "whose tokenizer is 'gpt2' or 'llama', not 'none'"),
        ({"tokenizer.ggml.pre": "falcon"}, "not 'falcon'"),
        ({"split.count": 2}, "one part of a model"),
    ],
)
def test_the_command_names_what_is_wrong_with_a_gguf_file(saved, tmp_path, monkeypatch, damage, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(damage(saved[1].read_bytes())) if callable(damage) else rewrite(saved[1], path, damage)
    assert message in refusal(path, monkeypatch)


def test_a_missing_file_or_a_context_too_large_for_the_device_is_refused(saved, tmp_path, monkeypatch):
    assert "No such file" in refusal(tmp_path / "absent.gguf", monkeypatch)
    assert "try fewer tokens or sequences" in refusal(saved[1], monkeypatch, "--tokens", "2000000000", "--forks", "64")


def test_a_model_may_be_split_over_files(saved, tmp_path):
    for number, prefixes in enumerate([("blk.0", "token"), ("blk.1", "output", "rope")], 1):
        path = tmp_path / f"m-0000{number}-of-00002.gguf"
        rewrite(saved[1], path, {"split.count": 2}, keep=lambda name, prefixes=prefixes: name.startswith(prefixes))
    whole, split = Checkpoint(saved[1]).weights(), Checkpoint(tmp_path / "m-00001-of-00002.gguf").weights()
    assert whole.keys() == split.keys() and all(np.array_equal(whole[name], split[name]) for name in whole)
