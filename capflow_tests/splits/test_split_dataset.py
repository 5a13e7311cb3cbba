import pytest

from capflow import SplitDataset


def test_partitions_are_consecutive_runs_in_the_order_of_their_names():
    parts = SplitDataset("abcdefghij", {"train": 0.7, "test": 0.1, "val": 0.2}, initial="train")
    assert (len(parts), parts[0], "".join(parts)) == (7, "b", "bcdefgh")
    assert (list(parts.select("test")), list(parts.select("val"))) == (["a"], ["i", "j"])


@pytest.mark.parametrize(
    ("partitions", "total", "sizes"),
    [
        ({"a": 0.29, "b": 0.71}, 100, [29, 71]),
        ({"a": 0.33, "b": 0.56, "c": 0.11}, 100, [33, 56, 11]),
        ({"a": 1 / 3, "b": 2 / 3}, 9, [3, 6]),
        ({"a": 1, "b": 0}, 5, [5, 0]),
        ({"a": 2, "b": 3.0}, 5, [2, 3]),
    ],
)
def test_binary_fractions_lose_no_item(partitions, total, sizes):
    assert list(SplitDataset(range(total), partitions).sizes.values()) == sizes


@pytest.mark.parametrize(("partitions", "leftover"), [({"a": 0.5, "b": 0.5}, 1), ({"a": 70, "b": 30}, 901)])
def test_what_is_left_over_is_told(partitions, leftover):
    with pytest.warns(UserWarning, match=f"{leftover} of 1,001 items belong to no partition"):
        assert SplitDataset(range(1001), partitions).leftover == leftover


@pytest.mark.parametrize(
    ("partitions", "message"),
    [
        ({"a": 1}, "at least two"),
        ({"a": -1, "b": 2}, "zero or more"),
        ({"a": float("nan"), "b": 2}, "zero or more"),
        ({"a": 0, "b": 0}, "above zero"),
        ({"a": 1.5, "b": 2}, "whole counts"),
        ({"a": 6, "b": 6}, "ask for 12 items"),
    ],
)
def test_impossible_partitions_are_refused(partitions, message):
    with pytest.raises(ValueError, match=message):
        SplitDataset(range(10), partitions)


def test_access_needs_a_known_selection_and_a_position_inside_it():
    parts = SplitDataset(range(10), {"a": 4, "b": 6})
    for access in (len, lambda parts: parts[0]):
        with pytest.raises(ValueError, match="no partition is selected"):
            access(parts)
    with pytest.raises(ValueError, match="choose from a, b"):
        parts.select("c")
    for position in (-1, 4):
        with pytest.raises(IndexError):
            parts.select("a")[position]
