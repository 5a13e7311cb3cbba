import shutil

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from capflow.images.duplicates import MAX_DIFFERENT_BITS, duplicate_groups
from capflow.images.index import INDEX_ROW, blank_rows, index_batch
from capflow.images.perceptual import THUMBNAIL_BYTES
from capflow_tests.images.pictures import blotches, index_of


def groups_of(paths):
    return duplicate_groups(index_of(paths)).tolist()


def saved(folder, images, suffix="png"):
    paths = [folder / f"{number}.{suffix}" for number in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    return paths


def made_up(hashes, thumbnails):
    records = blank_rows(len(hashes))
    records["ok"], records["perceptual_hash"] = True, hashes
    records["sha256"] = np.frombuffer(np.random.default_rng(0).bytes(32 * len(hashes)), "S32")
    records["thumbnail"] = np.ascontiguousarray(thumbnails, np.uint8).view(INDEX_ROW["thumbnail"]).ravel()
    return pa.Table.from_batches(pa.table(index_batch(records)).to_batches(100))


def test_copies_share_a_group_and_faulty_files_stand_alone(tmp_path):
    original = blotches(0, (320, 240))
    paths = saved(tmp_path, [original, blotches(1, (320, 240))])
    paths += saved(tmp_path, [original.resize((160, 160))], "jpg")
    paths += [shutil.copy(paths[1], tmp_path / "twin"), __file__, __file__, tmp_path / "absent"]
    assert groups_of(paths) == [0, 1, 0, 1, 4, 5, 6]
    assert groups_of([__file__]) == [0]
    assert groups_of([]) == []


def test_real_photographs_meet_their_smaller_copies_and_nothing_else(real_data, tmp_path):
    photos = sorted((real_data / "coco/tiny_coco").rglob("*.jpg"))
    copies = saved(tmp_path, [Image.open(path).reduce(2) for path in photos], "jpg")
    assert groups_of(photos + copies) == list(range(100)) * 2


def test_plain_pictures_that_hash_alike_are_told_apart_and_still_meet_their_copies(tmp_path):
    scenes = [Image.new("RGB", (128, 128), colour) for colour in ("red", "green", "black", "white", "grey")]
    for colour in ("red", "green", "blue", "purple"):
        for shape in ("ellipse", "rectangle"):
            scenes.append(Image.new("RGB", (128, 128), "white"))
            getattr(ImageDraw.Draw(scenes[-1]), shape)((40, 40, 87, 87), colour)
    assert groups_of(saved(tmp_path, scenes) + saved(tmp_path, scenes, "jpg")) == list(range(len(scenes))) * 2


def test_a_slow_fade_is_not_one_group_and_row_order_changes_no_group(tmp_path):
    start, end = blotches(0, (48, 48)), blotches(1, (48, 48))
    paths = saved(tmp_path, [Image.blend(start, end, step / 100) for step in range(101)])
    groups, backwards = np.array(groups_of(paths)), np.array(groups_of(paths[::-1])[::-1])
    assert 2 < len(set(groups)) < 20
    assert groups[0] != groups[-1]
    assert np.array_equal(groups[:, None] == groups, backwards[:, None] == backwards)


@given(st.integers(0, 2**64 - 1), st.sets(st.integers(0, 63), max_size=MAX_DIFFERENT_BITS + 2))
def test_the_search_finds_exactly_the_hashes_within_reach(value, bits):
    index = made_up([value, value ^ sum(1 << bit for bit in bits)], np.zeros((2, THUMBNAIL_BYTES)))
    assert duplicate_groups(index).tolist() == [0, 0 if len(bits) <= MAX_DIFFERENT_BITS else 1]


def test_a_crowd_with_one_hash_is_searched_without_every_pair():
    random = np.random.default_rng(0)
    thumbnails = random.integers(256, size=(50_000, THUMBNAIL_BYTES), dtype=np.uint8)
    thumbnails[:1000] = random.integers(100, 102, size=(1000, THUMBNAIL_BYTES))
    groups = duplicate_groups(made_up(np.zeros(len(thumbnails), np.uint64), thumbnails))
    assert groups.tolist() == [0] * 1000 + list(range(1000, 50_000))
