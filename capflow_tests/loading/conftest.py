import pytest

import capflow
from capflow_tests.loading.album import build_album


@pytest.fixture(scope="session")
def album(tmp_path_factory):
    """30 images: 18 train, 4 restval, 4 val and 4 test."""
    return capflow.open(build_album(tmp_path_factory.mktemp("album")))
