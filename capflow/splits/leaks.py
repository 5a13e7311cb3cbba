"""Pictures and groups that stand on both sides of a split."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.findings import Finding, error, warning

_NAMED = 4


def spanning_groups(groups: pa.Array, partitions: pa.Array) -> list[list[int]]:
    """The positions in each group that has members in more than one partition."""
    members = pa.table({"group": groups, "partition": partitions, "position": np.arange(len(groups))}).drop_null()
    spread = members.group_by("group", use_threads=False).aggregate(
        [("partition", "count_distinct"), ("position", "list")]
    )
    return sorted(spread.filter(pc.greater(spread["partition_count_distinct"], 1))["position_list"].to_pylist())


def find_leaks(
    images: pa.Table, partitions: pa.Array, policy: Literal["warn", "block", "drop"]
) -> tuple[list[Finding], NDArray[np.bool_]]:
    """A finding for each picture that is in two splits, and which images stay."""
    findings, keep = [], np.ones(len(images), bool)
    if "duplicate_group" not in images.column_names:
        return [], keep
    for positions in spanning_groups(images["duplicate_group"], partitions):
        copies = [(at, images["key"][at].as_py(), partitions[at].as_py()) for at in positions]
        held_out = [copy for copy in copies if copy[2] != "train"]
        if policy == "drop":
            for position, key, _ in (copy for copy in copies if copy[2] == "train"):
                keep[position] = False
                message = f"{key} is left out of train, as it shows the same picture as {_named(held_out)}"
                findings.append(warning("leak-dropped", f"{message}; pass --leaks warn to keep it", where=key))
            copies = held_out
        if len({partition for _, _, partition in copies}) > 1:
            remedy = {
                "warn": "remove a copy, or pass --leaks drop to leave training copies out",
                "block": "remove a copy, or pass --leaks drop or --leaks warn",
                "drop": "remove a copy",
            }[policy]
            report = error if policy == "block" else warning
            findings.append(report("leak", f"{_named(copies)} show the same picture; {remedy}", where=copies[0][1]))
    return findings, keep


def separated_groups(groups: pa.Array, partitions: pa.Array, field: str | None) -> list[Finding]:
    findings = []
    for positions in spanning_groups(groups, partitions) if field else []:
        where = f"{field} {groups[positions[0]].as_py()}"
        splits = " and ".join(sorted(pc.unique(partitions.take(positions)).to_pylist()))
        message = f"{where} is in {splits}, through supplied or earlier splits; mend the source, or pass --fresh"
        findings.append(warning("group-separated", message, where=where))
    return findings


def _named(copies: list[tuple[int, str, str]]) -> str:
    """A few of the copies, one from each split first."""
    one_of_each = {partition: (position, key, partition) for position, key, partition in reversed(copies)}
    shown = list(dict.fromkeys([*sorted(one_of_each.values()), *copies]))[:_NAMED]
    more = f" and {len(copies) - len(shown):,} more" if len(copies) > len(shown) else ""
    return ", ".join(f"{key} ({partition})" for _, key, partition in shown) + more
