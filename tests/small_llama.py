"""A small random checkpoint, saved by transformers itself, for the tests of examples/llm."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHAT = "<|im_start|>user\n{{ messages[0]['content'] }}<|im_end|>\n"


def save_small_llama(folder, **sizes):
    """Gives the model, in f32."""
    import torch
    import transformers

    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=64, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    tokenizer.train_from_iterator(["user\nthe quick brown fox jumps over the lazy dog and a small grey cat"], trainer)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT}))

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, max_position_embeddings=64, eos_token_id=1, rope_theta=300.0, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(1, 0.2) if weight.ndim == 1 else weight.normal_(0, weight.shape[1] ** -0.5)
    model.save_pretrained(folder)
    return model


def logits_of(model, tokens):
    """For each position, from transformers."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def greedy(model, prompt, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
