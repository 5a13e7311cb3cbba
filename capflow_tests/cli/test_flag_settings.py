import pytest

from capflow.cli.flag_settings import changed_settings
from capflow.errors import UsageError


def test_a_range_in_braces_names_each_shard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("09.tar", "10.tar", "{1..2}.tar"):
        (tmp_path / name).touch()
    changes = changed_settings({"captions": ["val={09..10}.tar", "{1..2}.tar"]}, tmp_path)
    assert changes == {"captions": ["val=09.tar", "val=10.tar", "{1..2}.tar"]}
    for text, message in [
        ("{09..11}.tar", "11.tar: there is no"),
        ("{10..09}.tar", "upwards"),
        ("{0..999999}", "most"),
    ]:
        with pytest.raises(UsageError, match=message):
            changed_settings({"captions": [text]}, tmp_path)
