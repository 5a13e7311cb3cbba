"""A CLIP of a few thousand weights, trained in a moment on a few pairs, such as colours and their names."""

import re

import numpy as np
from PIL import Image

COLOURS = {
    "red": (200, 40, 40),
    "green": (40, 200, 40),
    "blue": (40, 40, 200),
    "yellow": (200, 200, 40),
    "purple": (200, 40, 200),
    "teal": (40, 200, 200),
}


def picture_of(colour, seed):
    """Smooth noise around the colour."""
    noise = np.random.default_rng(seed).integers(-40, 40, (6, 6, 3)) + COLOURS[colour]
    return Image.fromarray(noise.astype(np.uint8)).resize((64, 48), Image.Resampling.BICUBIC)


def save_tiny_model(folder):
    pairs = [(picture_of(colour, 1000 + n), f"a {colour} wall") for n, colour in enumerate(COLOURS)]
    return save_trained_model(folder, pairs, ["[PAD]", "[UNK]", "a", "[END]", "wall", *COLOURS], positions=8, steps=60)


def save_trained_model(folder, pairs, words=None, positions=32, steps=150):
    """It learns the `pairs` of a picture and a caption. `[END]` must be the fourth of the `words`."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    pictures, texts = map(list, zip(*pairs, strict=True))
    words = words or list(dict.fromkeys(["[PAD]", "[UNK]", "a", "[END]", *re.findall(r"\w+", " ".join(texts))]))
    plain = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    plain.pre_tokenizer = pre_tokenizers.Whitespace()
    plain.post_processor = processors.TemplateProcessing(single="$A [END]", special_tokens=[("[END]", 3)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="[PAD]", unk_token="[UNK]")
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(words), "max_position_embeddings": positions, "bos_token_id": 0, "eos_token_id": 3}
    config = transformers.CLIPConfig(
        text_config=tower | text, vision_config=tower | {"image_size": 16, "patch_size": 8}, projection_dim=16
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = transformers.CLIPModel(config)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=positions, return_tensors="pt")
    batch |= processor(pictures, return_tensors="pt")
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        model(**batch, return_loss=True).loss.backward()
        optimiser.step()
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder
