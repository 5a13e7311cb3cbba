"""The stage `vocab`: the vocabulary, carried over, imported or learned, and then perhaps extended."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow.compute as pc

from capflow.config.settings import resolve
from capflow.config.values import Tokenizer, VocabSpec
from capflow.errors import DataError
from capflow.findings import Finding, error, warning
from capflow.pipeline.stage import Check, Context, Inputs, Plan, Stage, StageOutput
from capflow.pipeline.stages.assignment import AssignmentResult
from capflow.records.file_names import CODES, VOCAB
from capflow.records.tokens import Tokens
from capflow.versions.folder import latest_version
from capflow.versions.manifest import Pins
from capflow.versions.verifier import carried_file
from capflow.vocab.labels import encode_labels
from capflow.vocab.learner import extend_vocabulary, learn_vocabulary
from capflow.vocab.storage import load_vocabulary, save_vocabulary
from capflow.vocab.vocabulary import Vocabulary

# How much worse than a new vocabulary an old one may do: extra UNKs as a share of all tokens, and extra length.
MOST_EXTRA_UNKNOWN = 0.01
MOST_EXTRA_LENGTH = 0.10


CHECKS = (Check("vocabulary_fits", "A carried or imported vocabulary still suits the captions and the trainers."),)


class VocabParameters(msgspec.Struct, frozen=True):
    pins: dict[str, Any]
    vocab: str
    tokenizer: Tokenizer
    learn_from: Literal["train", "all"]
    vocab_from: str | None
    extend_vocab: bool


class NumberedToken(msgspec.Struct):
    id: int
    token: str


class VocabResult(msgspec.Struct):
    row_count: int
    kind: str
    fingerprint: str
    imported: str | None
    first_tokens: list[NumberedToken]


class VocabWork(msgspec.Struct):
    origin: str


@dataclass
class _Remarks:
    origin: str = ""
    imported: str | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def stages(plan: Plan) -> Iterator[Stage[VocabParameters]]:
    yield Stage(
        "vocab",
        "Tokens and their ids: as in the last version, else learned from the captions or imported.",
        plan.parameters(VocabParameters, pins=plan.settings.vocab_pins()),
        run,
        needs=("assignment",),
        observe=observe,
        checks=CHECKS,
        publishes=(VOCAB, CODES),
        carries=True,
    )


def observe(settings: VocabParameters, inputs: Inputs) -> dict[str, str]:
    return {"vocab_from": inputs.digests.of(_source(settings, inputs))} if settings.vocab_from else {}


def _source(settings: VocabParameters, inputs: Inputs) -> Path:
    """The file that `vocab_from` means: itself, or that of the dataset or version that it names."""
    path = resolve(settings.vocab_from or "", inputs.folder)
    return (latest_version(path) or path) / VOCAB if path.is_dir() else path


def run(settings: VocabParameters, context: Context) -> StageOutput[VocabResult]:
    teaching = _teaching_captions(settings, context)
    outcome = _Remarks()
    vocabulary = _carried(settings, context, outcome) or _imported(settings, context, outcome)
    if vocabulary is None:
        if not len(teaching):
            message = "no image is in train; give training captions too, or pass --learn-from all or --vocab-from"
            raise DataError(error("no-training-captions", message))
        vocabulary = learn_vocabulary(teaching, VocabSpec.parse(settings.vocab), settings.tokenizer)
        outcome.origin = f"learned from {len(teaching):,} captions ({settings.learn_from})"
        if context.latest:
            cause = "the settings changed" if context.previous else "--fresh was given"
            outcome.notes.append(f"vocabulary: learned anew, as {cause}; checkpoints of earlier versions will not fit")
    elif len(teaching):
        if settings.extend_vocab:
            vocabulary = _extended(vocabulary, teaching, VocabSpec.parse(settings.vocab), outcome)
        outcome.findings += _drift(vocabulary, teaching, VocabSpec.parse(settings.vocab))

    save_vocabulary(vocabulary, context.out / "vocab.json")
    if vocabulary.codes is not None:
        (context.out / "bpe.codes").write_bytes(vocabulary.codes.encode())
    kind = "words" if vocabulary.codes is None else f"BPE, {_merges(vocabulary):,} merges"
    first = [NumberedToken(*pair) for pair in enumerate(vocabulary.tokens[:20], 1)]
    result = VocabResult(len(vocabulary), kind, vocabulary.fingerprint, outcome.imported, first)
    return StageOutput(result, outcome.findings, VocabWork(outcome.origin), outcome.notes)


def _teaching_captions(settings: VocabParameters, context: Context) -> Tokens:
    table = context.records().read()
    if settings.learn_from == "all":
        return table.tokens
    return table.tokens.select(
        np.repeat(np.asarray(pc.equal(table.images["partition"], "train")), table.caption_counts)
    )


def _carried(settings: VocabParameters, context: Context, outcome: _Remarks) -> Vocabulary | None:
    if not context.previous:
        return None
    version, manifest = context.previous
    pins = manifest.pins
    if not _still_holds(pins, settings, context):
        return None
    outcome.origin = f"carried over from {version.name}"
    outcome.notes.append("vocabulary: carried over; every token keeps its id")
    if pins.imported_vocab:
        outcome.imported = pins.imported_vocab
        source = _source(settings, context)
        if source.is_file() and load_vocabulary(source).fingerprint != pins.imported_vocab:
            message = "it has changed since it was imported, and the old ids are kept; to take the new ones, "
            remedy = "name a copy of it with --vocab-from, or pass --fresh"
            outcome.findings.append(warning("imported-vocabulary-changed", message + remedy, file=source))
    return load_vocabulary(carried_file(version, "vocab.json"))


def _still_holds(pins: Pins, settings: VocabParameters, context: Context) -> bool:
    if pins.vocab == settings.pins:
        resplit = (
            pins.supplied_splits_replaced != context.result("assignment", AssignmentResult).supplied_splits_replaced
        )
        return not (resplit and settings.learn_from == "train" and not settings.vocab_from)
    # The same vocabulary under a new path, as after a move. Importing it again would lose the appended ids.
    source = settings.vocab_from and _source(settings, context)
    if source and pins.imported_vocab and pins.vocab["tokenizer"] == settings.tokenizer:
        return load_vocabulary(source).fingerprint == pins.imported_vocab
    return False


def _imported(settings: VocabParameters, context: Context, outcome: _Remarks) -> Vocabulary | None:
    if not settings.vocab_from:
        return None
    source = _source(settings, context)
    vocabulary = load_vocabulary(source, settings.tokenizer)
    if vocabulary.tokenizer != settings.tokenizer:
        message = f"it was made with another tokeniser; pass --tokenizer {vocabulary.tokenizer}"
        raise DataError(error("other-tokenizer", message, file=source))
    outcome.origin, outcome.imported = f"imported from {settings.vocab_from}", vocabulary.fingerprint
    outcome.notes.append(f"vocabulary: {outcome.origin}")
    return vocabulary


def _extended(old: Vocabulary, teaching: Tokens, spec: VocabSpec, outcome: _Remarks) -> Vocabulary:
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
