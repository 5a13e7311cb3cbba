"""Run every comparison, and write the table and the chart of docs/benchmarks.md.

DATA holds dataset_coco.json, captions_train.json, instances_train.json, photos/ and captions_photos.json.
"""

import argparse
import compileall
import importlib
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import capflow
from benchmarks.measure import Row
from benchmarks.results import table, write_results

PARTS = ("build", "prepro", "pretrained", "coco", "images", "downloads", "loading", "models")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument(
        "--tenfold", type=Path, help="a folder with the Karpathy and instances files at ten times the size"
    )
    parser.add_argument("--img2dataset", metavar="COMMAND", default="img2dataset", help="from its own environment")
    parser.add_argument("--only", choices=PARTS, nargs="+", help="run these, and leave the docs alone")
    arguments = parser.parse_args()
    os.environ.pop("DAGSTER_HOME", None)
    os.environ["IMG2DATASET"] = arguments.img2dataset
    # An installed package has its bytecode, as the peers do; a checkout may not.
    compileall.compile_dir(Path(capflow.__file__).parent, quiet=1)
    rows: list[Row] = []
    for name in arguments.only or PARTS:
        # A command's peak memory starts from that of the process that launched it, so each part gets a new one.
        with ProcessPoolExecutor(1) as process:
            found = process.submit(_run_part, name, arguments.data.resolve(), arguments.tenfold).result()
        print(table(found), end="\n\n", flush=True)
        rows += found
    if not arguments.only:
        write_results(rows, Path(__file__).parents[1] / "docs")


def _run_part(name: str, data: Path, tenfold: Path | None) -> list[Row]:
    part = importlib.import_module(f"benchmarks.{name}")
    with tempfile.TemporaryDirectory() as scratch:
        rows: list[Row] = part.run(data, Path(scratch))
        if tenfold and hasattr(part, "run_tenfold"):
            rows += part.run_tenfold(data, tenfold.resolve(), Path(scratch))
    return rows


if __name__ == "__main__":
    main()
