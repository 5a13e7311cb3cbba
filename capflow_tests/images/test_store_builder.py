import hashlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from capflow.images import digests
from capflow.images.store import PictureStore
from capflow_tests.images.pictures import blotches, by_pillow, contents, decibels, write_pictures

FILL = """
import os, resource, signal, sys
from pathlib import Path
from capflow.images.store_builder import fill_store
folder, paths = Path(sys.argv[1]), sys.stdin.read().splitlines()
def fill(**settings):
    fill_store(paths, folder / "stopped", folder / "cache", **{"size": 8, "workers": 2, **settings})
"""


def in_a_process(code, versions, paths):
    command = [sys.executable, "-c", FILL + code, str(versions.folder)]
    return subprocess.run(command, input="\n".join(paths), text=True, capture_output=True, timeout=120, check=False)


def assert_shows(versions, paths):
    for stored, path in zip(versions.pixels(), paths, strict=True):
        assert decibels(stored, by_pillow(Image.open(path), 8)) > 45


def test_shards_are_plain_hdf5_named_by_their_digest(many, versions):
    versions.fill([*many[:299], "/absent.jpg"])
    store, rows = PictureStore(versions.last), []
    for shard in sorted(versions.last.glob("*.h5"), key=lambda file: -file.stat().st_size):
        assert shard.stem == hashlib.sha256(shard.read_bytes()).hexdigest()
        with h5py.File(shard) as file:
            assert list(file) == ["images"]
            assert (file["images"].dtype, file["images"].chunks) == (np.uint8, None)
            rows.append(file["images"][:])
    assert np.array_equal(np.concatenate(rows), store.read(range(299)))
    assert store.index["sha256"][5].as_py() == hashlib.sha256(Path(many[5]).read_bytes()).digest()


def test_bytes_depend_on_neither_workers_nor_folder(many, versions, other, tmp_path):
    versions.fill(many[:600], workers=1)
    other.fill([shutil.copy(path, tmp_path) for path in many[:600]], workers=9)
    assert contents(versions.last) == contents(other.last)
    assert_shows(versions, many[:600])


@pytest.mark.parametrize("keep_cache", [True, False])
def test_one_percent_more_decodes_only_those_and_shares_every_shard(many, versions, keep_cache):
    versions.fill([path for row, path in enumerate(many) if row % 100])
    before = versions.shards()
    if not keep_cache:
        shutil.rmtree(versions.cache)
    filled = versions.fill(many)
    assert (filled.decoded, filled.reused) == (11, 1089)
    assert before.items() < versions.shards().items()
    assert len(versions.shards()) == len(before) + 1
    assert_shows(versions, many)


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("published", [True, False])
def test_touching_changes_no_byte(tmp_path, versions, size, published):
    paths = write_pictures(tmp_path, range(5))
    paths += [shutil.copy(paths[0], tmp_path / "twin.jpg"), __file__, "/absent.jpg"]
    versions.fill(paths, size=size)
    before = contents(versions.last)
    os.utime(paths[2], (1, 1))
    filled = versions.fill(paths, size=size, previous=versions.last if published else None)
    assert (filled.decoded, filled.reused, list(filled.faults)) == (0, 6, [6, 7])
    assert contents(versions.last) == before
    assert len(before) == (2 if size else 1)


def test_settled_files_are_not_read_again_but_an_edit_that_keeps_size_and_time_is_seen(tmp_path, versions, monkeypatch):
    monkeypatch.setattr("capflow.execution.signatures.SETTLING_SECONDS", 0)
    paths = [tmp_path / f"{seed}.bmp" for seed in range(3)]
    for seed, path in enumerate(paths):
        blotches(seed).save(path)
    versions.fill(paths)
    before = paths[1].stat()
    while paths[1].stat().st_ctime_ns == before.st_ctime_ns:
        blotches(9).save(paths[1])
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    read = []
    monkeypatch.setattr(digests, "read_picture_file", lambda path: read.append(path) or Path(path).read_bytes())
    assert versions.fill(paths).decoded == 1
    assert read == [str(paths[1])]
    assert_shows(versions, paths)


@pytest.mark.parametrize("change", [{"size": 4}, {"fit": "crop"}, {"size": 0}])
def test_other_settings_reuse_nothing(many, versions, change):
    versions.fill(many[:3])
    assert versions.fill(many[:3], **change).decoded == 3


def test_the_cache_saves_decoding_but_has_no_say_in_the_result(many, versions, other):
    versions.fill(many[:600])
    assert versions.fill(many[599:3:-1], previous=None).decoded == 0
    other.fill(many[599:3:-1])
    assert contents(versions.last) == contents(other.last)


def test_removed_pictures_leave_the_shards_and_the_cache(many, versions):
    versions.fill(many[:768])
    survivors = many[:250] + many[256:300]
    assert versions.fill(survivors).decoded == 0
    assert sorted(len(h5py.File(shard)["images"]) for shard in versions.last.glob("*.h5")) == [44, 256]
    assert {file.name for file in versions.cache.glob("*.h5")} == set(versions.shards())
    assert_shows(versions, survivors)
    before = contents(versions.last)
    versions.fill(survivors)
    assert contents(versions.last) == before


def test_nightly_additions_do_not_leave_a_shard_each(many, versions):
    for night in range(1, 25):
        assert versions.fill(many[:night]).decoded == 1
    assert len(versions.shards()) < 16
    assert_shows(versions, many[:24])


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_shard_is_never_reused(many, versions, damage):
    versions.fill(many[:300])
    shard = min(versions.last.glob("*.h5"), key=lambda file: file.stat().st_size)
    before, data = shard.stat(), shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 128]) if damage == "flip" else data[:5000])
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    if damage == "delete":
        shard.unlink()
    assert versions.fill(many[:300]).decoded == 44
    assert (versions.last / shard.name).read_bytes() == data


def test_a_damaged_index_or_memo_is_never_trusted(many, versions):
    versions.fill(many[:10])
    good = contents(versions.last)
    rows = np.arange(10, dtype=np.int32)
    (versions.last / "index.arrow").write_bytes(good["index.arrow"].replace(rows.tobytes(), rows[::-1].tobytes()))
    (versions.cache / "junk.arrow").write_bytes(b"junk")
    assert versions.fill(many[:10]).decoded == 10
    (versions.cache / "digests-1.bin").write_bytes(b"x" * 100)
    assert versions.fill(many[:10]).decoded == 0
    assert contents(versions.last) == good


@pytest.mark.parametrize("paths", [[], ["/absent.jpg"]])
def test_no_good_picture_gives_a_store_without_shards(versions, paths):
    for _ in range(2):
        assert len(versions.fill(paths).faults) == len(paths) == len(PictureStore(versions.last))
        assert not versions.shards()


def test_a_killed_build_keeps_its_finished_shards(many, versions, other):
    code = "fill(progress=lambda done, total: done >= 512 and os.kill(os.getpid(), signal.SIGKILL))"
    assert in_a_process(code, versions, many).returncode == -signal.SIGKILL
    assert versions.fill(many).reused >= 512
    other.fill(many)
    assert contents(versions.last) == contents(other.last)
    assert contents(versions.cache).keys() == contents(other.cache).keys()


def test_ctrl_c_leaves_no_thread_and_no_half_shard(many, versions):
    def interrupt(done, total):
        if done:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        versions.fill(many * 20, progress=interrupt)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("capflow-images")]
    assert {file.suffix for file in versions.cache.iterdir()} == {".h5", ".arrow"}
    assert versions.fill(many).reused >= 256


@pytest.mark.parametrize("room", [1000, 30_000, 200_000])
def test_a_disk_that_takes_no_more_is_an_os_error(many, versions, room):
    code = f"""
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
try:
    fill()
except OSError:
    sys.exit(42)
"""
    stopped = in_a_process(code, versions, many[:600])
    assert (stopped.returncode, stopped.stderr) == (42, "")
    assert not list(versions.cache.glob("*.tmp"))
    assert not versions.fill(many[:600]).faults


def test_memory_does_not_hold_the_pictures(many, versions):
    code = """
import tracemalloc
tracemalloc.start()
fill(size=256)
print(tracemalloc.get_traced_memory()[1], "pandas" in sys.modules)
"""
    peak, imported_pandas = in_a_process(code, versions, many).stdout.split()
    assert int(peak) < len(many) * 3 * 256**2 / 5
    assert imported_pandas == "False"
    shutil.rmtree(versions.folder)
