import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from capflow.errors import UsageError
from capflow.execution import cluster
from capflow_tests.images.pictures import contents

pytestmark = pytest.mark.slow

ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def start(tmp_path):
    """Starts a Dask program, and ends it after the test."""
    with ExitStack() as stack:

        def start(program, *arguments):
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *ON_LOOPBACK, *arguments]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        yield start


def start_scheduler(start, folder):
    file = folder / "scheduler.json"
    process = start("scheduler", "--port", "0", "--scheduler-file", str(file))
    while not (file.exists() and file.read_text().endswith("}")):
        assert process.poll() is None
        time.sleep(0.05)
    return process, json.loads(file.read_text())["address"]


def test_a_cluster_that_loses_a_worker_gives_the_local_result(start, many, versions, other, tmp_path):
    from distributed import Client

    _, address = start_scheduler(start, tmp_path)
    workers = [start("worker", address, "--no-nanny", "--nthreads", "1") for _ in range(2)]
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
    paths = [*many, "/absent.jpg", *many[::-1], __file__]
    killed_at = []

    def kill_half_way(done, total):
        if done >= total // 3 and not killed_at:
            workers[0].kill()
            killed_at.append(done)

    on_cluster = versions.fill(paths, dask=address, progress=kill_half_way)

    assert killed_at[0] < len(paths)
    assert on_cluster == other.fill(paths)
    assert contents(versions.last) == contents(other.last)


def test_a_cluster_that_cannot_work_is_named(start, many, versions, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "SECONDS_WITHOUT_WORKERS", 0.5)
    scheduler, address = start_scheduler(start, tmp_path)
    with pytest.raises(UsageError, match="has no workers"):
        versions.fill(many[:3], dask=address)
    scheduler.kill()
    scheduler.wait()
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.5)
    with pytest.raises(UsageError, match="no Dask scheduler answers"):
        versions.fill(many[:3], dask=address)


def test_losing_the_scheduler_is_named(start, many, versions, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 3)
    scheduler, address = start_scheduler(start, tmp_path)
    start("worker", address, "--no-nanny", "--nthreads", "1")
    with pytest.raises(UsageError, match="gave up"):
        versions.fill(many * 10, dask=address, progress=lambda done, total: done and scheduler.kill())
    assert versions.fill(many[:256]).faults == []
