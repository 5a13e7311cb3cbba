"""The files that --exclude names, which several stages and commands read."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from capflow.config.settings import resolve
from capflow.config.values import Source
from capflow.curation.review_files import read_exclusions
from capflow.curation.takedown import Takedown
from capflow.pipeline.stage import Plan, UserFiles


def exclusion_files(plan: Plan) -> list[UserFiles]:
    files = plan.settings.exclude
    return [UserFiles("raw_exclusions", "The lists of images to leave out.", files)] if files else []


def read_takedown(exclude: Sequence[str], folder: Path, roots: Sequence[Source], versions: Iterable[Path]) -> Takedown:
    """What the files exclude, with the pictures that `versions` remember for those lines."""
    lines = read_exclusions([resolve(text, folder) for text in exclude])
    return Takedown([line.image for line in lines], roots, versions)
