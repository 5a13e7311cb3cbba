"""`--where`: SQL expressions over a row for each caption, in a DuckDB that can reach no file and no network."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa

from capflow.curation.caption_rows import caption_rows
from capflow.curation.junk import SIGNS
from capflow.curation.revision import KEPT, Revision, revised
from capflow.errors import DataError
from capflow.findings import error
from capflow.records.arrays import filled, is_given
from capflow.records.caption_table import MATCH
from capflow.records.shard import Shard

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SANDBOX: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "400MB",
    "temp_directory": "",
    "threads": 1,
    "lock_configuration": True,
}
# These would see one shard and not the dataset.
_BEYOND_THE_ROW = {"SUBQUERY", "WINDOW", "STAR", "POSITIONAL_REFERENCE", "PARAMETER"}
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_CHANGING = """
    SELECT function_name FROM duckdb_functions() WHERE stability <> 'CONSISTENT' AND function_name <> 'error'"""


class FilterTask(msgspec.Struct, frozen=True):
    shard: Shard
    expressions: list[str]
    fields: bytes


def reason_of(expression: str) -> str:
    return f"where {' '.join(expression.split())}"


def check_expressions(expressions: Sequence[str], shard: Shard, fields: bytes) -> None:
    """Refuse any that is not a condition on one row, or that could give another answer next time."""
    rows = caption_rows(shard.read(np.arange(1)), fields)[:0]
    with _sandbox() as connection:
        changing = _CLOCKS | {name for (name,) in connection.execute(_CHANGING).fetchall()}
        for expression in expressions:
            with _naming_faults(expression, rows):
                for node in _nodes(_parsed(connection, expression, rows)):
                    if node.get("class") in _BEYOND_THE_ROW:
                        raise _refusal(expression, "looks beyond its own row", "use only that row's columns")
                    # DuckDB parses `current_date` and its like as columns.
                    clocks = [name for name in node.get("column_names", ()) if name.lower() in _CLOCKS]
                    called = [node.get("function_name", ""), *clocks]
                    if name := next((name for name in called if name.lower() in changing), None):
                        remedy = "write a fixed value; for a sample, use hash(id) % 10 = 0"
                        raise _refusal(expression, f"uses {name}, which changes from build to build", remedy)
                connection.register("captions", rows)
                (kind,) = connection.sql(f"SELECT ({expression}\n) FROM captions WHERE ({expression}\n) IS NULL").types
                if str(kind) != "BOOLEAN":
                    raise _refusal(expression, f"gives {kind}, not true or false", "compare it, as in words >= 3")


def filter_shard(task: FilterTask, folder: Path) -> Revision:
    """Each expression sees the captions that those before it kept."""
    table, text = task.shard.read(), " ".join(task.expressions).lower()
    rows = caption_rows(table, task.fields, [sign for sign in SIGNS if sign in text])
    verdicts, missing = np.full(len(rows), KEPT), dict[str, int]()
    reasons = list(map(reason_of, task.expressions))
    with _sandbox() as connection:
        for number, expression in enumerate(task.expressions):
            standing = np.flatnonzero(verdicts == KEPT)
            connection.register("captions", rows)
            with _naming_faults(expression, rows):
                answers = connection.sql(f"SELECT ({expression}\n) FROM captions").to_arrow_table()[0]
            verdicts[standing[~filled(answers)]] = number
            missing.setdefault(reasons[number], int((~is_given(answers)).sum()))
            rows = rows.filter(answers)
    if (verdicts == KEPT).all():
        return Revision(task.shard)
    revision = revised(table, verdicts, reasons, folder)
    for removal in revision.removals:
        removal.missing = missing[removal.reason]
    return revision


def _sandbox() -> "DuckDBPyConnection":
    import duckdb

    return duckdb.connect(config=_SANDBOX)


def _parsed(connection: "DuckDBPyConnection", expression: str, rows: pa.Table) -> Any:
    """Text that parses both bare and in brackets is one expression, so it cannot break out of the query around it."""
    for query in (f"SELECT {expression}", f"SELECT ({expression}\n)"):
        ((answer,),) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
        if (tree := json.loads(answer))["error"]:
            raise _refusal(expression, f"is not an SQL condition ({tree['error_message']})", _columns_advice(rows))
    return tree["statements"][0]["node"]["select_list"]


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)


@contextmanager
def _naming_faults(expression: str, rows: pa.Table) -> Iterator[None]:
    import duckdb

    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as fault:
        cause = re.sub(r"^[\w ]+ Error: ", "", str(fault).partition("\n")[0]).rstrip("!.")
        remedy = _columns_advice(rows)
        if MATCH not in rows.column_names and re.search(rf"\b{MATCH}\b", expression, re.IGNORECASE):
            remedy = f"`match` needs --embed with a picture-and-text model; {remedy}"
        elif isinstance(fault, duckdb.ConversionException):
            remedy = "where a column holds other values too, write try_cast(COLUMN AS DOUBLE)"
        raise _refusal(expression, f"fails ({cause})", remedy) from None


def _columns_advice(rows: pa.Table) -> str:
    names = (name if name.isidentifier() else '"{}"'.format(name.replace('"', '""')) for name in rows.column_names)
    return f"text goes in single quotes, and the columns are {', '.join(names)}"


def _refusal(expression: str, fault: str, remedy: str) -> DataError:
    return DataError(error("bad-where", f"--where {expression!r} {fault}", remedy))
