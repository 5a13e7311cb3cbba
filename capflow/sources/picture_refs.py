"""Where the pictures of a caption table are."""

import os
from collections.abc import Sequence

import pyarrow as pa

from capflow.config.values import Source


def picture_paths(images: pa.Table, roots: Sequence[Source]) -> list[str]:
    """Each image's file under the root given for its split, or else under the one given for all."""
    folders = {root.split: os.fspath(root.path) for root in roots}
    default = folders.get(None, os.fspath(roots[0].path))
    names = zip(images["root"].to_pylist(), images["file_path"].to_pylist(), strict=True)
    return [os.path.join(folders.get(root, default), name) for root, name in names]  # noqa: PTH118 - 10x faster
