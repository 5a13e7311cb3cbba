import json

import pytest

from capflow.config.values import Source
from capflow_tests.sources.reading import read_captions


@pytest.fixture
def save(tmp_path):
    """Write bytes, text, or anything else as JSON. The name has no extension, as forms are told by content."""

    def write(content, name="captions"):
        if not isinstance(content, bytes | str):
            content = json.dumps(content, ensure_ascii=False)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(save):
    """Read each content as a source of its own."""

    def read_contents(*contents, splits=None, **options):
        splits = splits or [None] * len(contents)
        paths = [save(content, f"source{number}") for number, content in enumerate(contents)]
        return read_captions(list(map(Source, paths, splits)), **options)

    return read_contents
