import pytest

from capflow_tests.building import build
from capflow_tests.scenes import records, write_json, write_pictures


@pytest.fixture
def source(tmp_path):
    return write_json(tmp_path / "captions.json", records(range(40)))


@pytest.fixture
def folder(tmp_path, source):
    """A built dataset of 40 pictures."""
    write_pictures(tmp_path / "photos", range(60))
    return build(
        tmp_path / "data",
        captions=["../captions.json"],
        images=["../photos"],
        image_size=16,
        split="train=0.8,val=0.1,test=0.1",
    )
