import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from operator import methodcaller

import pytest

from capflow.coco import cache
from capflow.coco.api import COCO
from capflow.errors import DataError
from capflow.execution.signatures import Signature

# Opens a file once every process is ready, and says whether it was the one to build the index.
OPENER = """
import sys
import time
from capflow.coco import cache
from capflow.execution.signatures import Signature
from capflow.coco.api import COCO
build = cache.index_file
cache.index_file = lambda *arguments: (print("built"), build(*arguments))
print("ready", flush=True)
sys.stdin.read()
print(len(list(COCO(sys.argv[1]).dataset["annotations"])))
"""


@pytest.fixture
def settled(monkeypatch):
    """Files count as old enough for their times to be trusted."""
    monkeypatch.setattr("capflow.execution.signatures.SETTLING_SECONDS", -1)


@pytest.fixture
def large(scene, write):
    scene["annotations"] = [{**scene["annotations"][0], "id": number} for number in range(20_000)]
    return write(scene)


def index_in(folder):
    (path,) = folder.glob("*.cocoindex")
    return path


def test_a_later_open_reads_neither_file(scene, write, settled, monkeypatch):
    path = write(scene)
    COCO(path)
    monkeypatch.delattr(cache, "sha256_of")
    monkeypatch.delattr(cache, "index_file")
    assert COCO(path).dataset == scene


def test_a_touched_file_is_not_indexed_again(scene, write, settled, monkeypatch):
    path = write(scene)
    COCO(path)
    os.utime(path, (5, 5))
    monkeypatch.delattr(cache, "index_file")
    assert COCO(path).dataset == scene


@pytest.mark.parametrize("trusting", [False, True])
def test_a_change_of_the_same_size_and_time_is_noticed(scene, write, request, trusting):
    if trusting:
        request.getfixturevalue("settled")
    path = write(scene)
    before, status = COCO(path), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text(json.dumps(scene).replace("hot dog", "hot cat"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert COCO(path).cats[2]["name"] == "hot cat"
    assert before.cats[2]["name"] == "hot dog"


def test_a_young_file_is_not_trusted_by_its_times(scene, write, monkeypatch):
    monkeypatch.setattr("capflow.execution.signatures.SETTLING_SECONDS", 3600)
    now = time.time_ns()
    monkeypatch.setattr(cache, "signature_of", lambda file: Signature(os.stat(file).st_size, 0, now, 0))  # noqa: PTH116
    COCO(write(scene))
    assert COCO(write(json.dumps(scene).replace("hot dog", "hot cat"))).cats[2]["name"] == "hot cat"


def test_a_file_that_changes_while_it_is_read(scene, write, monkeypatch):
    build = cache.index_file
    monkeypatch.setattr(cache, "index_file", lambda *arguments: (build(*arguments), write({"images": []})))
    with pytest.raises(DataError, match="changed while"):
        COCO(write(scene))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"hot dog", b"hot cat"),
        lambda data: data[:12] + b"\x63" + data[13:],
        lambda data: data[:-12] + b"\xff" * 12,
    ],
    ids=["emptied", "cut", "altered", "other version", "garbled end"],
)
def test_a_damaged_index_is_rebuilt(scene, write, cache_folder, settled, damage):
    path = write(scene)
    COCO(path)
    index = index_in(cache_folder)
    whole = index.read_bytes()
    index.write_bytes(damage(whole))
    assert COCO(path).dataset == scene
    assert index.read_bytes() == whole


def test_a_damaged_receipt_is_replaced(scene, write, cache_folder, settled):
    path = write(scene)
    COCO(path)
    index_in(cache_folder).with_suffix(".receipt").write_bytes(b"\xff{")
    assert COCO(path).dataset == scene


def test_nothing_is_written_beside_the_json(scene, write, tmp_path):
    path = write(scene, "input/instances.json")
    path.parent.chmod(0o555)
    assert COCO(path).dataset == COCO(path, tmp_path / "chosen").dataset == scene
    assert list(path.parent.iterdir()) == [path]
    assert index_in(tmp_path / "chosen")
    path.parent.chmod(0o755)


def test_it_opens_without_a_usable_cache_folder(scene, write):
    path = write(scene)
    with pytest.warns(UserWarning, match="pass another cache_dir"):
        assert COCO(path, cache_dir=path / "below a file").dataset == scene


def test_indexes_of_files_long_gone_are_removed(scene, write, cache_folder):
    gone = write(scene, "gone.json")
    COCO(gone)
    gone.unlink()
    old = index_in(cache_folder)
    os.utime(old.with_suffix(".receipt"), (5, 5))
    COCO(write(scene))
    assert index_in(cache_folder) != old


@pytest.mark.slow
def test_eight_processes_open_at_once_and_one_builds(large):
    command = [sys.executable, "-c", OPENER, large]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        process.stdin.close()
    outputs = []
    for process in processes:
        with process:
            outputs.append(process.stdout.read())
    assert sorted(outputs) == ["20000\n"] * 7 + ["built\n20000\n"]


def test_a_killed_writer_leaves_nothing_in_the_way(large, cache_folder):
    script = (
        "import os, sys; from capflow.coco.api import COCO; from capflow.coco.container import Writer;"
        "Writer.add_array = lambda *_: os.kill(os.getpid(), 9); COCO(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, large]).returncode == -signal.SIGKILL
    assert list(cache_folder.glob(".*.tmp"))
    assert not list(cache_folder.glob("*.cocoindex"))
    assert len(COCO(large).anns) == 20_000
    assert not list(cache_folder.glob(".*.tmp"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_get_a_path(large, method):
    coco = COCO(large)
    assert len(coco.dataset["annotations"]) == len(coco.columns.boxes) == 20_000
    assert len(pickle.dumps(coco)) < 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(methodcaller("loadAnns", [19_999]), coco).result() == [coco.anns[19_999]]


def test_a_worker_never_gets_other_data_than_its_parent(scene, write):
    pickled = pickle.dumps(COCO(write(scene)))
    write({"images": []})
    with pytest.raises(DataError, match="has changed since"):
        pickle.loads(pickled)
