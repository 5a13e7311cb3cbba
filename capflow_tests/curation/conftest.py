import pytest

from capflow_tests.curation.selecting import write_csv


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr("capflow.records.shard.SHARD_CAPTIONS", 3)


@pytest.fixture
def folder(tmp_path):
    """Two shards. The second has no `licence`, and its scores are not whole."""
    first = [["a.png", "A red kite", 5, "cc"], ["a.png", "Kite", 1, "cc"], ["b.png", "A dog, asleep", "", "own"]]
    second = [["c.png", "Two boats at a café", 2.5], ["d.png", "=A cat", 7.5], ["d.png", "A cat on a wall", 0.5]]
    write_csv(tmp_path / "part1.csv", [["image", "caption", "score", "licence"], *first])
    write_csv(tmp_path / "part2.csv", [["image", "caption", "score"], *second])
    return tmp_path
