"""`capflow build` with default settings, as a whole process, against the plain subword-nmt pipeline.

A shared machine's speed drifts, so three runs of the peer alternate with nine builds, and the medians count.
Each build starts from an empty folder, so it also creates its Dagster instance. Dagster's share is what a build of one
caption takes beyond a process that runs the same stages by themselves; a large build reads its captions during part of
that time. With `--learn-from all` the files must equal the peer's.
"""

import shutil
import sys
from pathlib import Path
from statistics import median_low

from benchmarks.measure import CAPFLOW, Cost, Row, measure, median_of, run_peer
from benchmarks.prepro import require_same_labels

STAGES_ALONE = """
import gc, sys
from pathlib import Path
gc.set_threshold(500_000)
from capflow.config.file import save_settings
from capflow.pipeline.runner import RunOptions
from capflow.pipeline.runner import run_stage
from capflow.pipeline.workspace import Workspace
folder, options = Path(sys.argv[2]), RunOptions()
folder.mkdir()
save_settings(folder, {"captions": [sys.argv[1]]})
for name in Workspace(folder).stages:
    run_stage(folder, name, options)
"""


def run(data: Path, scratch: Path) -> list[Row]:
    karpathy, folder = data / "dataset_coco.json", scratch / "build"
    plains, raws, builds = [], [], []
    for _ in range(3):
        plains.append(run_peer("plain_bpe", karpathy, scratch / "plain.json", scratch / "plain"))
        for _ in range(3):
            raws.append(_first_build(data / "captions_train.json", folder))
            builds.append(_first_build(karpathy, folder))
    plain, raw, built = map(median_low, (plains, raws, builds))
    _first_build(karpathy, folder, "--learn-from", "all")
    latest = folder / "latest"
    require_same_labels(
        (latest / "info.json", latest / "labels.h5"), (scratch / "plain.json", scratch / "plain_label.h5")
    )

    (tiny := scratch / "tiny.json").write_text('[{"image": "a.jpg", "caption": "A cat."}]', "utf-8")

    def stages_alone() -> Cost:
        shutil.rmtree(folder)
        return measure([sys.executable, "-c", STAGES_ALONE, tiny, folder])

    dagster = median_of(lambda: _first_build(tiny, folder), 5).seconds - median_of(stages_alone, 5).seconds
    _first_build(karpathy, folder)
    idle = median_of(lambda: measure([CAPFLOW, "build", folder]), 9)
    if "nothing to do" not in idle.output:
        raise SystemExit(f"the second build found work:\n{idle.output}")
    peer = "subword-nmt pipeline"
    return [
        Row("build", peer, "s", built.seconds, plain.seconds, 5),
        Row("build, peak memory", peer, "MB", built.megabytes, plain.megabytes, 1 / 0.6),
        Row("Dagster's share of a build", "the whole build", "s", dagster, built.seconds),
        Row("build with nothing to do", peer, "s", idle.seconds, plain.seconds, 100),
        Row("build from raw COCO captions", "build from the Karpathy file", "s", raw.seconds, built.seconds, 1),
        Row("check", "build", "s", median_of(lambda: measure([CAPFLOW, "check", karpathy])).seconds, built.seconds, 1),
        *_start_up(),
    ]


def run_tenfold(data: Path, tenfold: Path, scratch: Path) -> list[Row]:
    """At most eleven times the time is a ratio of 10/11."""
    folder = scratch / "build"
    once = median_of(lambda: _first_build(data / "dataset_coco.json", folder))
    ten_times = _first_build(tenfold / "dataset_coco.json", folder)
    return [
        Row("build at ten times the size", "10 x capflow", "s", ten_times.seconds, 10 * once.seconds, 10 / 11),
        Row("build at ten times the size, peak memory", "the limit", "MB", ten_times.megabytes, 6e9 / 2**20, 1),
    ]


def _first_build(source: Path, folder: Path, *flags: str) -> Cost:
    shutil.rmtree(folder, ignore_errors=True)
    return measure([CAPFLOW, "build", source, "-o", folder, *flags])


def _start_up() -> list[Row]:
    def seconds(*command: str) -> float:
        return median_of(lambda: measure(command), 9).seconds

    libraries = seconds(sys.executable, "-c", "import numpy, h5py")
    return [
        Row("capflow --help", "import numpy, h5py", "s", seconds(CAPFLOW, "--help"), libraries, 1 / 2),
        Row(
            "import capflow",
            "import numpy, h5py",
            "s",
            seconds(sys.executable, "-c", "import capflow"),
            libraries,
            1 / 2,
        ),
    ]
