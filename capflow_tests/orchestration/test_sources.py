"""Rules that the source of `capflow.orchestration` keeps."""

import ast
import re

import pytest

INLINED = (ast.ListComp, ast.SetComp, ast.DictComp)
CLOSURES = (ast.GeneratorExp, ast.Lambda, ast.FunctionDef)


def names_in(node, use):
    names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, use)}
    return names | ({arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)} if use is ast.Store else set())


def captured_by(node):
    return names_in(node, ast.Load) - names_in(node, ast.Store)


def crashing_names(source):
    """Variables of an inlined comprehension whose names a closure in the same function captures.

    Dagster reads its callers' `f_locals`, and Python 3.13.0 and 3.13.1 crash on such a frame (CPython issue 128396).
    """
    found = set()
    for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
        inner = [node for node in ast.walk(function) if node is not function]
        loops = [loop for node in inner if isinstance(node, INLINED) for loop in node.generators]
        captured = {name for node in inner if isinstance(node, CLOSURES) for name in captured_by(node)}
        found |= {name for loop in loops for name in names_in(loop.target, ast.Store)} & captured
    return found


@pytest.fixture(scope="module")
def sources(repository):
    return {path.name: path.read_text() for path in (repository / "capflow/orchestration").glob("*.py")}


def test_no_frame_can_crash_early_python_3_13(sources):
    crashing = "def f(rows):\n  a = [name for name in rows if any(r[name] for r in rows)]\n  [g(name) for name in a]"
    assert crashing_names(crashing) == {"name"}
    assert {name: found for name, source in sources.items() if (found := crashing_names(source))} == {}


def test_no_private_module_of_dagster_is_named_and_no_database_is_opened(sources):
    assert [name for name, source in sources.items() if re.search(r"dagster\w*\._|sqlite3", source)] == []
