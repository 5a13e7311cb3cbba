"""Label rows, their files, and the checks that read them back."""

import json
import pickle

import h5py
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capflow.config.values import VocabSpec
from capflow.errors import DataError
from capflow.records.tokens import Tokens
from capflow.vocab import words
from capflow.vocab.checks import decoding_faults, range_faults
from capflow.vocab.info import write_info
from capflow.vocab.label_file import LabelFile, write_label_file
from capflow.vocab.labels import encode_labels, encode_whole
from capflow.vocab.learned import LearnedVocabulary
from capflow.vocab.learner import learn_vocabulary
from capflow.vocab.speller import Speller
from capflow.vocab.storage import load_vocabulary

VOCAB = LearnedVocabulary(["a", "c@@", "at", "a@@", "t@@", "s", "UNK"], "#version: 0.2\nc a\nca t</w>\n")
TOKENS = Tokens.from_lists([["a", "cat"], ["a", "cats", "ñ"], ["ñ"], ["a", "a", "a", "a", "a"]])
COUNTS = np.array([1, 3])


@pytest.fixture
def label_path(tmp_path):
    path = tmp_path / "labels.h5"
    write_label_file(path, encode_labels(VOCAB, TOKENS, 4), np.array([0, 1, 4]), VOCAB.fingerprint)
    return path


def test_rows_and_their_counts_by_hand():
    labels = encode_labels(VOCAB, TOKENS, 4)
    assert labels.rows.tolist() == [[1, 2, 3, 0], [1, 2, 4, 5], [7, 0, 0, 0], [1, 1, 1, 1]]
    assert labels.lengths.tolist() == [3, 4, 1, 4]
    assert labels.full_lengths.tolist() == [3, 6, 1, 5]
    assert labels.unknown_counts.tolist() == [0, 1, 1, 0]
    assert labels.cut_mid_word.tolist() == [False, True, False, False]
    assert labels.split_words.tolist() == [1, 1, 0, 0]
    assert labels.token_counts.tolist() == [0, 7, 2, 1, 1, 1, 1, 2]


ANY_CAPTIONS = st.lists(
    st.lists(st.lists(st.sampled_from([*"aaabbc@ \xa0\n猫", "UNK", "</w>"]), max_size=5).map("".join), max_size=6),
    min_size=1,
    max_size=8,
)


@given(ANY_CAPTIONS, ANY_CAPTIONS, st.sampled_from(["bpe", "word"]), st.integers(0, 9), st.integers(1, 9))
def test_rows_are_cut_whole_captions_and_pass_the_check(tmp_path_factory, taught, others, kind, number, width):
    vocab = learn_vocabulary(Tokens.from_lists(taught), VocabSpec(kind, number), "words")
    tokens = Tokens.from_lists(taught + others)
    whole = encode_whole(vocab, tokens)
    path = tmp_path_factory.getbasetemp() / "any-labels.h5"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(words, "BLOCK_TOKENS", 7)
        labels = encode_labels(vocab, tokens, width)
        write_label_file(path, labels, np.array([0, len(tokens)]), None)
        assert decoding_faults(path, vocab, tokens) == []
    captions = [ids.tolist() for ids in np.split(whole.ids, whole.offsets[1:-1])]
    assert labels.rows.tolist() == [(ids + [0] * width)[:width] for ids in captions]
    assert labels.unknown_counts.tolist() == [ids.count(vocab.unk_id) for ids in captions]
    assert labels.token_counts.tolist() == np.bincount(whole.ids, minlength=len(vocab) + 1).tolist()


def test_any_one_changed_id_fails_the_check(label_path):
    rows = LabelFile(label_path).rows.copy()
    assert decoding_faults(label_path, VOCAB, TOKENS) == []
    for place in np.ndindex(rows.shape):
        for wrong in set(range(len(VOCAB) + 2)) - {rows[place]}:
            changed = rows.copy()
            changed[place] = wrong
            with h5py.File(label_path, "r+") as file:
                file["labels"][...] = changed
            assert decoding_faults(label_path, VOCAB, TOKENS), (place, wrong)


def test_a_row_cut_early_fails_the_check_with_both_texts(label_path):
    with h5py.File(label_path, "r+") as file:
        file["labels"][3, 3], file["label_length"][3] = 0, 3
    assert decoding_faults(label_path, VOCAB, TOKENS) == [
        "row 4 has length 3 and reads 'a a a'; its caption is 'a a a a a'"
    ]


@pytest.mark.parametrize("length", [3, 5])
def test_a_wrong_length_fails_the_check(label_path, length):
    with h5py.File(label_path, "r+") as file:
        file["label_length"][1] = length
    assert f"row 2 has length {length}" in decoding_faults(label_path, VOCAB, TOKENS)[0]


@pytest.mark.parametrize("word", ["as", "cañs"])
def test_the_check_does_not_trust_the_encoders_spelling(tmp_path, monkeypatch, word):
    spell = Speller.spell
    monkeypatch.setattr(Speller, "spell", lambda *both: spell(*both)._replace(ids=[[5, 7, 6] for _ in both[1]]))
    tokens = Tokens.from_lists([[word]])
    write_label_file(tmp_path / "labels.h5", encode_labels(VOCAB, tokens, 4), np.array([0, 1]), None)
    assert decoding_faults(tmp_path / "labels.h5", VOCAB, tokens)


def test_labels_of_another_vocabulary_or_other_captions_fail_the_check(label_path):
    assert "is for the vocabulary" in decoding_faults(label_path, LearnedVocabulary(VOCAB.tokens), TOKENS)[0]
    assert "for 1 captions" in decoding_faults(label_path, VOCAB, Tokens.from_lists([["a"]]))[0]


def test_ranges_must_tile_the_rows_image_by_image(label_path):
    assert range_faults(label_path, COUNTS) == []
    assert range_faults(label_path, np.array([2, 2]))[0].endswith("has rows 1 to 1, and its captions are 1 to 2")
    assert "ranges for 2 images" in range_faults(label_path, np.array([4]))[0]
    with h5py.File(label_path, "r+") as file:
        file["label_end_ix"][1] = 3
    assert range_faults(label_path, np.array([1, 2])) == ["the file has 4 rows, and the ranges should cover 3"]


def test_the_label_file_has_the_same_bytes_each_time_and_pickles_as_a_path(label_path, tmp_path):
    write_label_file(tmp_path / "again.h5", encode_labels(VOCAB, TOKENS, 4), np.array([0, 1, 4]), VOCAB.fingerprint)
    assert (tmp_path / "again.h5").read_bytes() == label_path.read_bytes()
    pickled = pickle.dumps(LabelFile(label_path))
    assert b"numpy" not in pickled
    file = pickle.loads(pickled)
    label_path.unlink()
    assert (file.starts.tolist(), file.ends.tolist(), file.fingerprint) == ([0, 1], [1, 4], VOCAB.fingerprint)
    assert file.rows[2].tolist() == [7, 0, 0, 0]


def test_a_compressed_file_without_lengths_is_read(tmp_path):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.create_dataset("labels", data=np.array([[4, 0], [5, 6]], ">i8"), compression="gzip")
        file["label_start_ix"], file["label_end_ix"] = [1], [2]
    old = LabelFile(tmp_path / "old.h5")
    assert (old.rows.tolist(), old.lengths.tolist(), old.fingerprint) == ([[4, 0], [5, 6]], [1, 2], None)


def test_bad_label_files_are_named_with_their_fault(label_path, tmp_path):
    (tmp_path / "cut.h5").write_bytes(label_path.read_bytes()[:-20])
    h5py.File(tmp_path / "other.h5", "w").close()
    with h5py.File(label_path, "r+") as file:
        file.attrs["capflow_format"] = 2
    causes = {"cut": "not a whole HDF5", "other": "dataset 'labels'", "labels": "newer", "absent": "cannot be read"}
    for name, cause in causes.items():
        with pytest.raises(DataError, match=rf"{name}\.h5.*{cause}"):
            LabelFile(tmp_path / f"{name}.h5")


@pytest.mark.parametrize("width", [3, None])
@pytest.mark.parametrize("image_id", [2**53 - 1, "a|%s", 'a"', "a\\", "\x7f", "a\n", "é😀"])
def test_the_info_json_is_what_json_dump_writes(tmp_path, image_id, width):
    image = {"split": "restval", "file_path": "val/a b.jpg", "id": image_id, "width": width}
    write_info(tmp_path / "info.json", VOCAB, pa.Table.from_pylist([{"key": "k", **image}] * 9000))
    images = [{key: value for key, value in image.items() if value is not None}] * 9000
    expected = json.dumps({"ix_to_word": VOCAB.ix_to_word, "images": images, "bpe": VOCAB.codes})
    assert (tmp_path / "info.json").read_bytes() == expected.encode()
    assert load_vocabulary(tmp_path / "info.json").fingerprint == VOCAB.fingerprint


@pytest.mark.parametrize(
    ("folder", "name"), [("legacy/ucm_cocotalk", "cocotalk"), ("golden", "bpe"), ("golden", "word")]
)
def test_real_label_files_are_reproduced_through_their_own_vocabulary(real_data, folder, name):
    images = json.loads((real_data / folder / "dataset.json").read_bytes())["images"]
    tokens = Tokens.from_lists(sentence["tokens"] for image in images for sentence in image["sentences"])
    vocab, path = load_vocabulary(real_data / folder / f"{name}.json"), real_data / folder / f"{name}_label.h5"
    labels, original = encode_labels(vocab, tokens, 16), LabelFile(path)
    np.testing.assert_array_equal(labels.rows, original.rows, strict=True)
    np.testing.assert_array_equal(labels.lengths, original.lengths, strict=True)
    assert decoding_faults(path, vocab, tokens) == []
    assert range_faults(path, np.array([len(image["sentences"]) for image in images])) == []
