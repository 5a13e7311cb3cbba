"""A real Dask scheduler and worker processes, one of which is killed in each stage that maps over shards."""

import importlib

import pytest

from capflow.config.file import save_settings
from capflow.errors import UsageError
from capflow.execution.cluster import ClusterExecutor
from capflow.pipeline.runner import RunOptions, run_stage
from capflow.pipeline.workspace import Workspace
from capflow.versions.manifest import read_manifest
from capflow_tests.building import build
from capflow_tests.clusters import Cluster
from capflow_tests.scenes import records, write_json, write_pictures

pytestmark = pytest.mark.slow

# Loaded by each worker: while there is a file `trap`, the first worker to begin a task dies in it.
TRAP = """
import os, signal, sys, threading

def watch(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "_run_checked":
        try:
            stage = open("trap").read()
            os.rename("trap", f"died-in-{stage}")
        except OSError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

def dask_setup(worker):
    threading.setprofile(watch)
"""
STAGES = ["captions", "images", "vocab", "labels"]


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address. Each worker's nanny starts another in its place."""
    (tmp_path / "trap.py").write_text(TRAP)
    with Cluster(tmp_path) as cluster:
        cluster.add_worker("--nworkers", "2", "--preload", tmp_path / "trap.py")
        yield cluster.address


def test_the_result_equals_the_local_one(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("capflow.records.shard.SHARD_CAPTIONS", 40)
    files = [write_json(tmp_path / f"{file}.json", records(range(18 * file, 18 * file + 20))) for file in range(4)]
    settings = {"captions": list(map(str, files)), "images": [str(write_pictures(tmp_path / "photos", range(80)))]}
    (folder := tmp_path / "on-cluster").mkdir()
    save_settings(folder, settings)
    options = RunOptions(dask=cluster)
    for stage in Workspace(folder).stages:
        if stage in STAGES:
            (tmp_path / "trap").write_text(stage)
        run_stage(folder, stage, options)
    assert sorted(path.name for path in tmp_path.glob("died-in-*")) == sorted(f"died-in-{stage}" for stage in STAGES)
    assert read_manifest(folder / "v1").files == read_manifest(build(tmp_path / "local", **settings) / "v1").files

    (module := tmp_path / "elsewhere").mkdir()
    (module / "only_here.py").write_text("def same(value): return value")
    monkeypatch.syspath_prepend(module)
    # The scheduler lacks it too, and must not need it.
    with pytest.raises(UsageError, match=r"^a Dask worker lacks only_here; install"):
        list(ClusterExecutor(cluster, []).map(importlib.import_module("only_here").same, [1]))
