from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capflow import DataError, UsageError
from capflow.config.file import load_settings, save_settings
from capflow.config.settings import sources
from capflow.config.shares import Shares

CLEAN = 'captions = ["train=a.json"]\nmax_length = 20\nsplit = "train=0.8,val=0.2"\ntokenizer = "chars"\n'


def settings_from(folder, content):
    (folder / "capflow.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(folder)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("max_length", "Max-Length").replace("chars", " Chars"),
        CLEAN.replace("20", '"20"').replace('["train=a.json"]', '"train=a.json"'),
        CLEAN.replace('["train=a.json"]', '{train = "a.json"}').replace('"train=0.8,val=0.2"', "{train=0.8, val=0.2}"),
    ],
)
def test_a_file_as_people_write_it_gives_the_same_settings(tmp_path, saved):
    assert settings_from(tmp_path, saved) == settings_from(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_lenght = 3", "unknown key 'max_lenght'; did you mean max_length"),
        ("max_length = 0", "max_length is 0; it must be a whole number from 1 to 4096"),
        ('tokenizer = "spacy"', "tokenizer is 'spacy'; it must be one of chars, neuraltalk2, whitespace, words"),
        ('exports = ["csv"]', "exports is .*one of coco, .*karpathy"),
        ('skip_bad = "perhaps"', "skip_bad is 'perhaps'; it must be true or false"),
        ('maps = [{file = "m.txt"}]', "maps is .*a table of path"),
        ('vocab = "bpe"', "use bpe:N"),
        ('split = "train=most"', "a size is a fraction"),
        ('name = "my-data"', "as in my_data"),
        ("format = 2", "upgrade capflow"),
        ("images = C:\\photos", "not valid TOML.*line 2"),
        ("images = " + "[" * 5000, "nested too deeply"),
    ],
)
def test_a_wrong_key_or_value_is_named_with_what_is_allowed(tmp_path, line, message):
    with pytest.raises(UsageError, match=f"capflow.toml.*{message}"):
        settings_from(tmp_path, f'captions = "a.json"\n{line}\n')


def test_saving_keeps_comments_and_restores_defaults(tmp_path):
    settings_from(
        tmp_path, '# mine\ncaptions = "a.json"\nmax-length = 20  # long ones\nseed = 3\n[[maps]]\npath = "m"\n'
    )
    save_settings(tmp_path, {"max_length": 24, "seed": None, "vocab": "word:2"})
    text, settings = (tmp_path / "capflow.toml").read_text(), load_settings(tmp_path)
    assert "# mine" in text and "# long ones" in text
    assert (settings.max_length, settings.seed, settings.vocab, settings.maps[0].path) == (24, 0, "word:2", "m")


def test_the_default_name_is_the_folders_also_when_it_is_restored(tmp_path):
    (folder := tmp_path / "my scenes").mkdir()
    assert save_settings(folder, {"captions": ["a.json"], "name": "other"}).name == "other"
    assert save_settings(folder, {"name": None}).name == load_settings(folder).name == "my_scenes"


def test_paths_start_at_the_dataset_and_split_names_are_made_canonical(tmp_path):
    (found,) = sources(["Validation=../a.json"], tmp_path / "dataset")
    assert found == (tmp_path / "a.json", "val", None)


@pytest.mark.parametrize(
    ("text", "total", "sizes"),
    [
        ("train=0.71,test=0.29", 100, {"train": 71, "test": 29}),
        ("a=0.1,b=0.2,c=0.7", 10, {"a": 1, "b": 2, "c": 7}),
        ("train=rest,Dev=5,test=10%", 50, {"train": 40, "val": 5, "test": 5}),
        ("a=1/3,b=2/3", 10, {"a": 3, "b": 7}),
        ("train=1,test=0", 9, {"train": 9, "test": 0}),
    ],
)
def test_sizes_are_exact(text, total, sizes):
    assert Shares.parse(text).sizes(total) == sizes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train=70,test=30", "leave 900 of 1,000 images in no split"),
        ("train=rest,test=2000", "ask for 2,000 images"),
        ("train=0.8,test=0.3", "add up to 1.1"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(text, message):
    with pytest.raises(DataError, match=message):
        Shares.parse(text).sizes(1000)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=6).filter(any), st.integers(0, 10**7))
def test_fractions_account_for_every_image(weights, total):
    shares = {f"s{number}": Fraction(weight, sum(weights)) for number, weight in enumerate(weights)}
    sizes = Shares.parse(str(Shares(shares, {}, None))).sizes(total)
    assert sum(sizes.values()) == total
    assert all(abs(sizes[name] - share * total) < 1 for name, share in shares.items())


def test_the_default_name_keeps_accented_letters_and_the_format_may_be_quoted(tmp_path):
    (folder := tmp_path / "données 2024").mkdir()
    (folder / "capflow.toml").write_text('format = "1"\ncaptions = "c.json"')
    assert load_settings(folder).name == "donnees_2024"
