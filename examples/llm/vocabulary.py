"""The tokenizer that a GGUF file describes, as llama.cpp reads it."""

from typing import Any

from config import require
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _REST = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = _SUFFIX + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _REST
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _REST

SPLITTERS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "qwen2": [_QWEN2],
    "deepseek-r1-qwen": [_QWEN2],
    "llama-bpe": [_LLAMA3],
    "llama3": [_LLAMA3],
    "llama-v3": [_LLAMA3],
    "tekken": [_TEKKEN],
}
"""By `tokenizer.ggml.pre`: the patterns that cut a text into words, in turn. A file holds only the name."""

LIKE_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "tekken")
"""These take a word whole if it is a token, and begin a text with BOS unless the file says otherwise."""

ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>")
"""Control tokens that end an answer, though a file may not name them as such."""

_SPACE = "▁"


def special_tokens(fields: dict[str, Any]) -> dict[str, int]:
    """`fields` are those under `tokenizer.ggml`."""
    known = {"bos": 1, "eos": 2, "unknown": 0} if fields["model"] == "llama" else {}
    known |= {name.removesuffix("_token_id"): token for name, token in fields.items() if name.endswith("_token_id")}
    return {role: token for role, token in known.items() if 0 <= token < len(fields.get("tokens", ()))}


def stop_tokens(fields: dict[str, Any]) -> tuple[int, ...]:
    named = {token for role, token in special_tokens(fields).items() if role in ("eos", "eot", "eom")}
    return tuple(sorted(named | {token for token, text in enumerate(fields.get("tokens", ())) if text in ENDINGS}))


def tokenizer_of(fields: dict[str, Any]) -> Tokenizer:
    require("tokenizer", fields["model"], ("gpt2", "llama"))
    texts, special = fields["tokens"], special_tokens(fields)
    ids = {text: token for token, text in enumerate(texts)}
    tokenizer = _byte_level(fields, ids) if fields["model"] == "gpt2" else _sentencepiece(fields, ids)
    whole = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    kinds = zip(texts, fields.get("token_type", ()), strict=False)
    tokenizer.add_tokens([AddedToken(text, special=whole[k], normalized=False) for text, k in kinds if k in whole])
    if "bos" in special and fields.get("add_bos_token", fields["model"] == "llama" or fields["pre"] in LIKE_LLAMA3):
        bos = {"id": "bos", "ids": [special["bos"]], "tokens": [texts[special["bos"]]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
    return tokenizer


def word_splitter(name: str) -> pre_tokenizers.PreTokenizer:
    words = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITTERS[name]]
    return pre_tokenizers.Sequence([*words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _byte_level(fields: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    require("pre-tokenizer", fields["pre"], tuple(SPLITTERS))
    pairs = (merge.partition(" ") for merge in fields["merges"])
    merges = [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=fields["pre"] in LIKE_LLAMA3))
    tokenizer.pre_tokenizer, tokenizer.decoder = word_splitter(fields["pre"]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(fields: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    """It lists no merges: any two pieces that spell a token may join, the token with the best score first."""
    best_first = [text for _, text in sorted(zip(fields["scores"], fields["tokens"], strict=True), key=lambda p: -p[0])]
    pairs = ((text[:cut], text[cut:]) for text in best_first for cut in range(1, min(len(text), 256)))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if fields.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", len(prefix))]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
