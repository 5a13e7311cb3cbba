"""A loader's place as a checkpoint stores it, with what it takes to tell that the data is still the same."""

from collections.abc import Mapping
from typing import Any

import msgspec

from capflow.errors import DataError
from capflow.loading.contents import Contents
from capflow.loading.sampler import Step

STATE_FORMAT = 1


class _State(msgspec.Struct):
    format: int
    version: int | None
    split: str
    data: str
    vocab_fingerprint: str
    seed: int
    shuffle: bool
    epoch: int
    position: int


def state_of(contents: Contents, split: str, step: Step) -> dict[str, Any]:
    identity = contents.version, split, contents.fingerprint(split), contents.vocab.fingerprint
    return msgspec.structs.asdict(_State(STATE_FORMAT, *identity, *step))


def step_of(contents: Contents, split: str, state: Mapping[str, Any]) -> Step:
    """The step that a state saved, if it was saved from this data."""
    saved = _parse(state)
    remedy = f"open the data it was saved from (version={saved.version})" if saved.version else "open its files"
    if saved.vocab_fingerprint != contents.vocab.fingerprint:
        raise DataError(
            f"the loader state is from another vocabulary (fingerprint {saved.vocab_fingerprint[:12]}, "
            f"here {contents.vocab.fingerprint[:12]}); {remedy}, or start a new loader"
        )
    if saved.split != split:
        raise DataError(f"the loader state is from split {saved.split!r}, but this loader reads {split!r}")
    if saved.data != contents.fingerprint(split):
        raise DataError(f"the loader state is from other data; {remedy}, or start a new loader")
    if saved.epoch < 0 or not 0 <= saved.position < max(len(contents.split(split)), 1):
        raise DataError(f"the loader state is damaged: epoch {saved.epoch}, position {saved.position}")
    return Step(saved.seed, saved.shuffle, saved.epoch, saved.position)


def _parse(state: Mapping[str, Any]) -> _State:
    try:
        saved = msgspec.convert(state, _State)
    except msgspec.ValidationError as fault:
        raise DataError(f"this is not a loader state ({fault}); pass what state_dict() returned") from None
    if saved.format != STATE_FORMAT:
        raise DataError(f"the loader state has format {saved.format}, from another capflow; upgrade to read it")
    return saved
