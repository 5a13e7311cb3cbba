import inspect

from capflow.cli.build import build
from capflow.cli.build_help import SUBJECTS
from capflow_tests.scenes import run_capflow


def test_every_flag_is_shown_under_its_subject_after_an_example():
    assert sorted(" ".join(SUBJECTS.values()).split()) == sorted(inspect.signature(build).parameters)
    text = run_capflow("build", "--help").stdout
    marks = [
        "capflow build captions.csv --images",
        "Cleaning:",
        "--where",
        "Splits:",
        "--group-by",
        "Running:",
        "--dask",
    ]
    assert sorted(marks, key=text.index) == marks
