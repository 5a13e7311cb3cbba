"""A Hugging Face tokeniser of ten tokens."""

import json

import pytest

WORDS = ["!", "<s>", "</s>", "<pad>", "<unk>", "A", "a", "cat", "dog", "sits"]


def save_tokenizer(folder, words=WORDS, **config):
    """Id 0 is an ordinary token, and the file asks for a padding and a cut of its own."""
    tokenizers = pytest.importorskip("tokenizers", reason="needs the hf extra")
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<unk>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    tokenizer.enable_padding(length=20)
    tokenizer.enable_truncation(3)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
