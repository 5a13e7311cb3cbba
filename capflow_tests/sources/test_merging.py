import pytest

from capflow.config.values import Source
from capflow.errors import DataError, UsageError
from capflow.records.derived_ids import derived_ids
from capflow_tests.sources.samples import PAIRS, captions_in, coco, codes, column, delimited

CAT, DOG = coco({"a.jpg": ["A cat"]}), coco({"b.jpg": ["A dog"]})


def test_derived_ids_never_change(read):
    assert derived_ids(["a.jpg", "train/猫.png"]).tolist() == [8946717530374740, 5080605112603517]
    assert read("a.jpg,A cat sleeps\n").table.captions["id"].to_pylist() == [1370455148072769]


def test_derived_ids_do_not_depend_on_row_order(read):
    def ids(pairs):
        reading = read(delimited(pairs))
        captions = reading.table.captions.to_pydict()
        return set(zip(column(reading, "key"), column(reading, "id"), strict=True)), set(
            zip(*captions.values(), strict=True)
        )

    assert ids(PAIRS) == ids(PAIRS[::-1])
    assert all(0 <= number < 2**53 for _, number in ids(PAIRS)[0])


def test_one_path_in_several_sources_is_one_image(read):
    reading = read("image,caption\na.jpg,A pet\n", CAT, [{"image_id": 1, "caption": "An animal"}])
    assert (captions_in(reading), column(reading, "id")) == ({"a.jpg": ["A pet", "A cat", "An animal"]}, [1])
    assert (reading.findings, reading.forms) == ([], ["CSV", "COCO captions", "JSON records"])


def test_one_id_for_two_paths_in_two_sources_is_replaced(read):
    reading = read(CAT, coco({"b.jpg": ["A dog"], "c.jpg": ["A cow"]}), splits=["train", "test"])
    assert column(reading, "id") == [*derived_ids(["a.jpg", "b.jpg"]).tolist(), 2]
    assert column(reading, "source_id") == ["1", "1", None]
    assert codes(reading) == ["image-id-clash", "repeated-caption-id"]
    assert all(name in reading.findings[0].message for name in ("a.jpg", "b.jpg"))


def test_a_path_listed_twice_in_one_source_is_reported(read):
    document = coco({"a.jpg": ["A cat"], ".\\a.jpg": ["A pet"]})
    reading = read(document)
    assert (captions_in(reading), codes(reading)) == ({"a.jpg": ["A cat", "A pet"]}, ["repeated-image"])


def test_one_image_in_two_splits(read):
    reading = read("image,caption,split\na.jpg,A cat,train\nb.jpg,A dog,val\na.jpg,A pet,test\n")
    assert [(f.code, f.line) for f in reading.findings] == [("image-in-two-splits", 4)]
    assert (list(captions_in(reading)), reading.dropped_images, reading.dropped_captions) == (["b.jpg"], 1, 2)


def test_splits_with_their_own_folders_may_share_names(read, tmp_path):
    own = [Source(tmp_path / "x", "train"), Source(tmp_path / "y", "val")]
    reading = read(CAT, CAT, splits=["restval", "val"], roots=own)
    assert (column(reading, "key"), column(reading, "root")) == (["train/a.jpg", "val/a.jpg"], ["train", "val"])
    shared = [Source(tmp_path, "train"), Source(tmp_path, "val")]
    assert codes(read(CAT, CAT, splits=["train", "val"], roots=shared)) == ["image-in-two-splits"]
    assert codes(read(CAT, splits=["test"], roots=own)) == ["no-image-folder"]
    with pytest.raises(UsageError, match="--images train="):
        read(CAT, roots=[Source(tmp_path / "x"), Source(tmp_path / "y")])


def test_split_names(read):
    names = ["Train", "VALIDATION", "restval", "holdout", "../up"]
    reading = read(
        delimited([("image", "caption", "split"), *((f"{n}.jpg", f"A cat {n}", s) for n, s in enumerate(names))])
    )
    assert column(reading, "split") == ["train", "val", "restval", "holdout"]
    assert codes(reading) == ["bad-split-name", "unusual-split"]


def test_a_sources_split_wins_over_its_records_and_says_so(read):
    reading = read("image,caption,split\na.jpg,A cat,val\nb.jpg,A dog,restval\n", splits=["train"])
    assert (column(reading, "split"), codes(reading)) == (["train", "restval"], ["split-overridden"])


def test_split_lists(read, save):
    names = ["x/a.jpg", "x/b.jpg", "x/c.jpg", "x/d.jpg", "x/e.jpg", "x/f.jpg", "y/f.jpg"]
    lists = [
        Source(save("\ufeffimage\r\nx\\a.jpg\r\n\r\nb\r\ne.jpg\r\nf.jpg\r\n", "train.txt"), "train"),
        Source(save("3\nz.jpg\nx/e.jpg\n", "test.txt"), "test"),
    ]
    reading = read(coco({name: [f"A picture {name}"] for name in names}), split_lists=lists)
    assert dict(zip(column(reading, "key"), column(reading, "split"), strict=True)) == {
        "x/a.jpg": "train",
        "x/b.jpg": "train",
        "x/c.jpg": "test",
    }
    assert [(f.code, f.line) for f in reading.findings[:3]] == [
        ("unclear-list-entry", 6),
        ("unknown-list-entry", 2),
        ("image-in-two-splits", 3),
    ]
    assert (codes(reading)[3:], reading.dropped_images) == (["not-in-split-list"] * 3, 4)


def test_a_list_may_store_accents_another_way(read, save):
    lists = [Source(save("cafe\u0301.jpg", "list"), "val")]
    assert column(read(coco({"caf\u00e9.jpg": ["A cup"]}), split_lists=lists), "split") == ["val"]


def test_comments_and_headings_in_a_split_list_are_passed_over(read, save):
    listed = save("# Exported on Monday\nimage\na.jpg\nz.jpg\n", "list")
    reading = read("image,caption\na.jpg,A dog runs far\n", split_lists=[Source(listed, "train")])
    assert [(found.code, found.line) for found in reading.findings] == [("unknown-list-entry", 4)]


def test_split_lists_that_fit_nothing_or_cannot_be_read(read, save, tmp_path):
    assert codes(read(DOG, split_lists=[Source(save("z.jpg", "list"), "train")]), "error") == ["nothing-left"]
    with pytest.raises(DataError) as raised:
        read(DOG, split_lists=[Source(tmp_path / "absent", "train")])
    assert codes(raised.value) == ["unreadable-file"]
