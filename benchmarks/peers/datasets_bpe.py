"""Web pairs by Hugging Face datasets and tokenizers: python -m benchmarks.peers.datasets_bpe CACHE LENGTH FILE...

It loads the Parquet files, splits them, trains BPE on the training captions and encodes all of them. tokenizers uses
every core by itself. The split is the library's usual one, which shuffles, so the later steps read rows out of order.
"""

import sys

import datasets
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

BATCH = 10_000


def main(cache: str, length: int, files: list[str]) -> None:
    datasets.disable_progress_bars()
    pairs = datasets.Dataset.from_parquet(files, cache_dir=cache)
    first = pairs.train_test_split(0.1, seed=0)
    held_out = first["test"].train_test_split(0.5, seed=0)
    splits = datasets.DatasetDict(train=first["train"], val=held_out["train"], test=held_out["test"])

    tokenizer = Tokenizer(models.BPE(unk_token="UNK", end_of_word_suffix="</w>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(
        vocab_size=10_000,
        min_frequency=2,
        end_of_word_suffix="</w>",
        special_tokens=["<pad>", "UNK"],
        show_progress=False,
    )
    teaching = splits["train"].select_columns("TEXT").iter(BATCH)
    tokenizer.train_from_iterator((batch["TEXT"] for batch in teaching), trainer)
    tokenizer.enable_truncation(length)

    def encode(texts: list[str]) -> dict[str, list[list[int]]]:
        return {"ids": [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]}

    print(splits.map(encode, input_columns="TEXT", batched=True, batch_size=BATCH).num_rows)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
