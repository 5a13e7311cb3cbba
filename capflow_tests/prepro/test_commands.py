"""Input on which the originals crash, and failures."""

import json
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from capflow.cli.prepro import prepro_bpe, prepro_labels, prepro_ngrams, prepro_reference
from capflow.errors import DataError, UsageError
from capflow.vocab.label_file import LabelFile

both_vocabularies = pytest.mark.parametrize("command", [prepro_bpe, prepro_labels])


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name="data.json"):
    return json.loads(Path(name).read_bytes())


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@both_vocabularies
def test_images_need_no_folder_and_no_cocoid(karpathy, command):
    command(
        karpathy(("restval", ["a"], {"filepath": "é", "cocoid": 70}), ("Valid", ["b"]), ("x", ["c"], {"imgid": None}))
    )
    first, second, third = read()["images"]
    assert first == {"split": "restval", "file_path": "é/0.jpg", "id": 70}
    assert second == {"split": "Valid", "file_path": "1.jpg", "id": 1}
    assert isinstance(third["id"], int)


@pytest.mark.parametrize(("caption", "pieces"), [("a b a", ["a", "b"]), ("ab cd", ["a@@", "b", "c@@", "d"])])
def test_captions_that_allow_no_merge_are_spelled_out(karpathy, caption, pieces):
    prepro_bpe(karpathy(("train", [caption])))
    assert (list(read()["ix_to_word"].values()), read()["bpe"]) == ([*pieces, "UNK"], "#version: 0.2\n")


def test_words_get_unk_only_if_one_is_dropped(karpathy):
    source = karpathy(("train", [["a b", "", "a b"]]))
    prepro_labels(source, threshold=0, max_length=2)
    assert read()["ix_to_word"] == {"1": "a b", "2": ""}
    assert LabelFile(Path("data_label.h5")).rows.tolist() == [[1, 2]]
    prepro_labels(source, threshold=1)
    assert read()["ix_to_word"] == {"1": "a b", "2": "UNK"}


def test_sizes_come_from_headers_whatever_the_orientation(karpathy):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save("0.jpg", exif=exif)
    prepro_bpe(karpathy(("val", ["a"])), images_root=".")
    assert list(read()["images"][0].items())[-3:] == [("id", 0), ("width", 4), ("height", 2)]
    Path("1.jpg").write_text("no picture")
    with pytest.raises(DataError) as raised:
        prepro_bpe(karpathy(*[("val", ["a"])] * 3), images_root=".")
    assert [finding.file for finding in raised.value.findings] == ["1.jpg", "2.jpg"]


@pytest.mark.parametrize("form", ["coco", "csv", "karpathy"])
def test_all_commands_give_captions_without_splits_the_same_ones(karpathy, form):
    source = Path(f"captions.{form}")
    if form == "coco":
        images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(40)]
        annotations = [{"id": n, "image_id": n, "caption": "A cat sits."} for n in range(40)]
        source.write_text(json.dumps({"images": images, "annotations": annotations}))
    elif form == "csv":
        source.write_text("image,caption\n" + "".join(f"{n}.jpg,A cat sits.\n" for n in range(40)))
    else:
        source = karpathy(*[(None, ["a cat sits"])] * 40)
    prepro_bpe(source)
    prepro_ngrams(source, Path("data.json"), "new/folder/cats", "train")
    prepro_reference(source, output_json=Path("reference.json"))
    held_out = [{"id": image["id"]} for image in read()["images"] if image["split"] != "train"]
    assert len(held_out) == 4
    assert read("reference.json")["images"] == held_out
    ngrams = pickle.loads(Path("new/folder/cats-words.p").read_bytes())
    assert ngrams["document_frequency"]["a", "cat", "sits", "<eos>"] == ngrams["ref_len"] == 36


@both_vocabularies
def test_every_empty_caption_and_image_is_named_and_nothing_is_replaced(karpathy, command):
    command(karpathy(("train", ["a cat"])))
    source = karpathy(("train", ["a", ""]), ("train", []), ("val", ["", "b"], {"cocoid": 99}))
    before = files()
    with pytest.raises(DataError, match="image 99 has an empty caption") as raised:
        command(source)
    places = [finding.where for finding in raised.value.findings]
    assert places == ["images[1]", "images[0].sentences[1]", "images[2].sentences[0]"]
    assert files() == before


@pytest.mark.parametrize("command", ["prepro-labels", "prepro-ngrams", "prepro-reference"])
@pytest.mark.parametrize("room", [100, 3000])
@pytest.mark.slow
def test_running_out_of_room_leaves_earlier_outputs(karpathy, command, room):
    source = karpathy(("val", [f"{n} cats" for n in range(300)]))
    prepro_labels(source, threshold=0 if command == "prepro-ngrams" else 1)
    prepro_ngrams(source, Path("data.json"), "cats")
    before = files()
    flags = ["--dict_json", "data.json", "--output_pkl", "cats"] if command == "prepro-ngrams" else []
    done = subprocess.run(
        [Path(sys.executable).with_name("capflow"), command, "--input_json", source, *flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        # Python would leave its bytecode cut short at the limit.
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "cannot write" in done.stderr
    assert "Traceback" not in done.stderr
    assert files() == before


def test_an_output_cannot_be_an_input_a_folder_or_the_other_output(karpathy):
    source = karpathy(("val", ["a cat"]))
    Path("taken_label.h5").mkdir()
    before = files()
    with pytest.raises(UsageError, match="is an input"):
        prepro_reference(source, output_json=Path("dataset.json"))
    with pytest.raises(UsageError, match="is a folder"):
        prepro_labels(source, output_h5="taken")
    with pytest.raises(UsageError, match="named twice"):
        prepro_bpe(source, Path("data_label.h5"))
    assert files() == before


def test_a_split_that_no_image_has_is_refused(karpathy):
    source = karpathy(("val", ["a cat"]))
    prepro_labels(source)
    with pytest.raises(UsageError, match=r"'valid'.*val 1"):
        prepro_ngrams(source, Path("data.json"), split="valid")


def test_a_reference_claims_no_licence_for_other_data(karpathy):
    images = [("train", ["a"]), ("restval", ["é b", ""], {"cocoid": 7}), ("test", []), ("test", ["c"])]
    prepro_reference(karpathy(*images))
    captions = enumerate([(7, "é b"), (7, ""), (3, "c")])
    expected = {
        "info": {},
        "licenses": [],
        "type": "captions",
        "images": [{"id": 7}, {"id": 2}, {"id": 3}],
        "annotations": [{"image_id": image, "caption": text, "id": number} for number, (image, text) in captions],
    }
    assert Path("data.json").read_text() == json.dumps(expected)


@pytest.mark.parametrize(("image_id", "licences"), [(42, 8), (43, 0)])
def test_coco_is_known_by_its_names_and_ids(karpathy, image_id, licences):
    fields = {"filepath": "val2014", "filename": "COCO_val2014_000000000042.jpg", "cocoid": image_id}
    prepro_reference(karpathy(("val", ["a"], fields)))
    assert len(read()["licenses"]) == licences


def test_images_that_are_left_out_are_named(capsys):
    annotations = [{"image_id": 1, "caption": "A cat"}]
    Path("a.json").write_text(json.dumps({"images": [{"id": 1}, {"id": 2}], "annotations": annotations}))
    prepro_labels(Path("a.json"))
    assert "warning no-captions: image 2" in capsys.readouterr().out


def test_shared_ids_are_written_as_the_originals_do_with_a_warning(karpathy, capsys):
    prepro_labels(karpathy(("train", ["a"]), ("train", ["b"], {"cocoid": 0})))
    assert [image["id"] for image in read()["images"]] == [0, 0]
    assert "warning duplicate-image-id" in capsys.readouterr().out


def test_remedies_name_the_command_that_has_the_flag():
    Path("a.csv").write_text("image,caption\na.jpg,A cat\nb.jpg,\n")
    with pytest.raises(DataError, match=r"--skip-bad\n.*belongs to `capflow build`"):
        prepro_labels(Path("a.csv"))
