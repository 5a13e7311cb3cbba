"""The vocabulary: carried over, imported or learned, and then perhaps extended."""

import numpy as np
import pyarrow.compute as pc

from capflow.config.values import VocabSpec
from capflow.errors import DataError
from capflow.findings import Finding, error, warning
from capflow.pipeline.job import Job, Outcome
from capflow.records.caption_table import CaptionTable
from capflow.records.tokens import Tokens
from capflow.versions.manifest import Pins
from capflow.versions.verifier import carried_file
from capflow.vocab.labels import encode_labels
from capflow.vocab.learner import extend_vocabulary, learn_vocabulary
from capflow.vocab.storage import load_vocabulary, save_vocabulary
from capflow.vocab.vocabulary import Vocabulary

# How much worse than a new vocabulary an old one may do: extra UNKs as a share of all tokens, and extra length.
MOST_EXTRA_UNKNOWN = 0.01
MOST_EXTRA_LENGTH = 0.10


def vocab(job: Job) -> Outcome:
    settings = job.settings
    teaching = _teaching_captions(job)
    outcome = Outcome()
    vocabulary = _carried(job, outcome) or _imported(job, outcome)
    if vocabulary is None:
        if not len(teaching):
            message = "no image is in train; give training captions too, or pass --learn-from all or --vocab-from"
            raise DataError(error("no-training-captions", message))
        vocabulary = learn_vocabulary(teaching, settings.vocab_spec, settings.tokenizer)
        job.run.learned[vocabulary.fingerprint] = vocabulary
        outcome.facts["origin"] = f"learned from {len(teaching):,} captions ({settings.learn_from})"
        if job.workspace.latest:
            cause = "the settings changed" if job.workspace.previous else "--fresh was given"
            outcome.notes.append(f"vocabulary: learned anew, as {cause}; checkpoints of earlier versions will not fit")
    elif len(teaching):
        if settings.extend_vocab:
            vocabulary = _extended(vocabulary, teaching, settings.vocab_spec, outcome)
        outcome.findings += _drift(vocabulary, teaching, settings.vocab_spec)

    save_vocabulary(vocabulary, job.out / "vocab.json")
    if vocabulary.codes is not None:
        (job.out / "bpe.codes").write_bytes(vocabulary.codes.encode())
    outcome.facts |= {
        "dagster/row_count": len(vocabulary),
        "kind": "words" if vocabulary.codes is None else f"BPE, {_merges(vocabulary):,} merges",
        "fingerprint": vocabulary.fingerprint,
        "first tokens": [{"id": number, "token": token} for number, token in enumerate(vocabulary.tokens[:20], 1)],
    }
    return outcome


def _teaching_captions(job: Job) -> Tokens:
    table = CaptionTable.load(job.output_of("assignment"))
    if job.settings.learn_from == "all":
        return table.tokens
    return table.tokens.select(
        np.repeat(np.asarray(pc.equal(table.images["partition"], "train")), table.caption_counts)
    )


def _carried(job: Job, outcome: Outcome) -> Vocabulary | None:
    if not job.workspace.previous:
        return None
    version, manifest = job.workspace.previous
    pins = manifest.pins
    if not _still_holds(pins, job):
        return None
    outcome.facts["origin"] = f"carried over from {version.name}"
    outcome.notes.append("vocabulary: carried over; every token keeps its id")
    if pins.imported_vocab:
        outcome.facts["imported"] = pins.imported_vocab
        source = job.stage.inputs["vocab_from"]
        if source.is_file() and load_vocabulary(source).fingerprint != pins.imported_vocab:
            message = "it has changed since it was imported, and the old ids are kept; to take the new ones, "
            remedy = "name a copy of it with --vocab-from, or pass --fresh"
            outcome.findings.append(warning("imported-vocabulary-changed", message + remedy, file=source))
    return load_vocabulary(carried_file(version, "vocab.json"))


def _still_holds(pins: Pins, job: Job) -> bool:
    settings = job.settings
    if pins.vocab == settings.vocab_pins():
        resplit = pins.supplied_splits_replaced != job.workspace.built("assignment").facts["supplied splits replaced"]
        return not (resplit and settings.learn_from == "train" and not settings.vocab_from)
    # The same vocabulary under a new path, as after a move. Importing it again would lose the appended ids.
    source = job.stage.inputs.get("vocab_from")
    if source and pins.imported_vocab and pins.vocab["tokenizer"] == settings.tokenizer:
        return load_vocabulary(source).fingerprint == pins.imported_vocab
    return False


def _imported(job: Job, outcome: Outcome) -> Vocabulary | None:
    if not job.settings.vocab_from:
        return None
    source = job.stage.inputs["vocab_from"]
    vocabulary = load_vocabulary(source, job.settings.tokenizer)
    if vocabulary.tokenizer != job.settings.tokenizer:
        message = f"it was made with another tokeniser; pass --tokenizer {vocabulary.tokenizer}"
        raise DataError(error("other-tokenizer", message, file=source))
    outcome.facts |= {"origin": f"imported from {job.settings.vocab_from}", "imported": vocabulary.fingerprint}
    outcome.notes.append(f"vocabulary: {outcome.facts['origin']}")
    return vocabulary


def _extended(old: Vocabulary, teaching: Tokens, spec: VocabSpec, outcome: Outcome) -> Vocabulary:
    new = extend_vocabulary(old, teaching, spec)
    if len(new) > len(old):
        outcome.notes.append(
            f"vocabulary: ids {len(old) + 1:,} to {len(new):,} appended; a checkpoint needs rows for them"
        )
        if new.unk_id != len(new):
            message = (
                f"UNK keeps id {new.unk_id}, which is not the last; a beam search that suppresses only the last id, "
                "as ImageCaptioning.pytorch's does by default, must be given UNK's id"
            )
            outcome.findings.append(warning("unk-not-last", message))
    return new


def _merges(vocabulary: Vocabulary) -> int:
    return (vocabulary.codes or "\n").count("\n") - 1


def _drift(old: Vocabulary, teaching: Tokens, spec: VocabSpec) -> list[Finding]:
    """Compare with a new vocabulary of the same kind, since some UNKs and split words are normal."""
    if old.codes is None and spec.kind == "bpe":
        spec = VocabSpec("word", 5)
    elif old.codes is not None and spec.kind == "word":
        spec = VocabSpec("bpe", _merges(old))
    new = learn_vocabulary(teaching, spec, old.tokenizer)
    (length, unknown), (new_length, new_unknown) = (
        (int(labels.full_lengths.sum()), int(labels.unknown_counts.sum()))
        for labels in (encode_labels(vocabulary, teaching, 1) for vocabulary in (old, new))
    )
    if (unknown - new_unknown) / length > MOST_EXTRA_UNKNOWN:
        message = (
            f"{unknown / length:.1%} of the tokens are UNK, against {new_unknown / new_length:.1%} with a new "
            "vocabulary; pass --extend-vocab to append what is missing, or --fresh to start again"
        )
    elif length / new_length - 1 > MOST_EXTRA_LENGTH:
        message = (
            f"captions take {length / new_length - 1:.0%} more tokens than with a new vocabulary; "
            "when you next train from scratch, change --vocab or pass --fresh to learn one"
        )
    else:
        return []
    return [warning("vocabulary-drift", message)]
