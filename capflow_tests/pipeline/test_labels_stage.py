"""What the stage `labels` warns of."""

import pytest

from capflow.versions.manifest import read_findings
from capflow_tests.building import build
from capflow_tests.scenes import records, write_json


@pytest.mark.parametrize(("held_out", "warned"), [(24, ["train"]), (25, ["test", "train"])])
def test_cut_captions_are_reported_for_train_and_for_splits_large_enough_to_judge(tmp_path, held_out, warned):
    rows = records(range(held_out + 3), split=lambda number: "test" if number < held_out else "train")
    folder = build(tmp_path / "data", captions=[write_json(tmp_path / "all.json", rows)], max_length=3)
    assert [found.where for found in read_findings(folder / "latest") if found.code == "many-cut"] == warned
