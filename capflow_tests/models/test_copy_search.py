import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

from capflow.execution.budget import Budget
from capflow.execution.executor import LocalExecutor
from capflow.images.index import blank_rows, index_batch
from capflow.images.perceptual import SKETCH_SIDE, thumbnails
from capflow.models.alignment import agreement
from capflow.models.copy_search import LEAST_AGREEMENT, CopySearch, EmbeddedPictures
from capflow.models.vector_store import StoreHeader, VectorStore, store_shard, write_index


def scene(seed):
    """Sky above grass, with patches of its own."""
    cells = np.random.default_rng(seed).integers(-40, 40, (6, 6, 3))
    cells += np.repeat([[[120, 160, 210]], [[60, 130, 50]]], 3, axis=0)
    return Image.fromarray(cells.astype(np.uint8)).resize((120, 90), Image.Resampling.BICUBIC)


def small(pictures):
    return thumbnails(np.stack([picture.resize((SKETCH_SIDE, SKETCH_SIDE)) for picture in pictures]))


@pytest.mark.parametrize(
    "disguise",
    [
        ImageOps.mirror,
        lambda picture: picture.crop((20, 4, 112, 75)),
        lambda picture: ImageOps.pad(picture, (120, 120), color="black"),
        lambda picture: ImageOps.mirror(picture.crop((0, 0, 100, 90))).point(lambda level: level * 0.8),
    ],
)
def test_a_copy_agrees_with_its_original_and_with_no_other_picture(disguise):
    originals = [scene(seed) for seed in range(10)]
    these, those = small(originals), small(map(disguise, originals))
    assert agreement(these, those).min() >= LEAST_AGREEMENT
    assert agreement(those, np.roll(those, 1, axis=0)).max() < LEAST_AGREEMENT
    assert (agreement(these, those) == agreement(those, these)).all()


def test_blank_pictures_agree_with_nothing():
    blank = small([Image.new("RGB", (8, 8), "white")])
    assert agreement(blank, blank) < 0.01


def embedded(folder, digests, vectors, looks):
    rows = blank_rows(len(digests))
    rows["ok"], rows["sha256"], rows["thumbnail"] = True, digests, looks.view(rows["thumbnail"].dtype).ravel()
    folder.mkdir()
    shard = store_shard(digests, {"embedding": vectors}, folder)
    numbers = np.arange(len(digests), dtype=np.int32)
    write_index(folder, StoreHeader("", "", "", [shard.path.name]), 0 * numbers, numbers)
    return EmbeddedPictures(pa.table(index_batch(rows)), VectorStore(folder))


def test_planted_copies_are_found_in_any_order_on_any_cores(tmp_path, monkeypatch):
    pytest.importorskip("usearch", reason="needs the models extra")
    monkeypatch.setattr("capflow.models.copy_search._ROWS_AT_ONCE", 333)
    chance = np.random.default_rng(0)
    digests = np.frombuffer(chance.bytes(32 * 1000), "S32")
    vectors, looks = chance.normal(size=(1000, 96)).astype(np.float32), chance.integers(0, 256, (1000, 432), np.uint8)
    # Twenty are alike for the model, and only ten of them for the eye.
    vectors[980:], looks[990:] = vectors[:20] + 0.3 * vectors[980:], looks[10:20]
    for cores, order in [(1, np.arange(1000)), (3, chance.permutation(1000))]:
        own = embedded(tmp_path / str(cores), digests[order], vectors[order], looks[order])
        search = CopySearch(own, LocalExecutor(Budget.of(cores)), cores, lambda done, total: None)
        assert sorted(map(sorted, order[search.copies()].T.tolist())) == [[n, n + 980] for n in range(10, 20)]
    one = embedded(tmp_path / "one", digests[:1], vectors[50:51], looks[50:51])
    assert order[search.copies_of(one)].tolist() == [50]
