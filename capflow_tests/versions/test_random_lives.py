"""Random lives of a dataset, against a model that knows which picture is which and never forgets."""

import itertools
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import capflow
from capflow.config.file import save_settings
from capflow.pipeline.cleaner import clean_dataset
from capflow.pipeline.rollback import roll_back_dataset
from capflow.records import shard
from capflow.versions.folder import version_folders
from capflow.versions.manifest import read_manifest
from capflow.versions.verifier import verify_version
from capflow_tests.versions.album import Album, spoil


class Killed(BaseException):
    pass


class Life:
    def __init__(self, root, seed, monkeypatch):
        self.random, self.monkeypatch, self.numbers = random.Random(seed), monkeypatch, itertools.count(100)
        self.has_pictures = seed % 3 != 1
        self.album = Album(root, 14, has_pictures=self.has_pictures, has_ids=not self.has_pictures, leaks="block")
        self.away = {}
        # The model: for each seed of the splits, every split and token id that was ever served; and every version.
        self.splits, self.tokens, self.versions = {}, {}, {}

    def some(self, numbers):
        return self.random.sample(sorted(numbers), min(len(numbers), self.random.randint(1, 4)))

    def add(self):
        self.album.add(itertools.islice(self.numbers, self.random.randint(1, 6)))

    def remove(self):
        for number in self.some(self.album.names)[: max(len(self.album.names) - 8, 0)]:
            self.away[number] = self.album.names.pop(number)

    def bring_back(self):
        for number in self.some(self.away):
            self.album.names[number] = f"back{next(self.numbers)}/{Path(self.away.pop(number)).name}"

    def reorder(self):
        self.album.names = dict(self.random.sample(list(self.album.names.items()), len(self.album.names)))

    def rename(self):
        names, turn = self.album.names, next(self.numbers)
        if self.has_pictures:
            self.album.names = {n: f"{at}{Path(name).suffix}" for at, (n, name) in enumerate(names.items())}
        else:
            self.album.names = {n: f"moved{turn}/{Path(name).name}" for n, name in names.items()}

    def convert(self):
        for number in self.some(self.album.names) if self.has_pictures else ():
            self.album.names[number] = f"converted{next(self.numbers)}{self.random.choice(['.png', '.jpg'])}"
            self.album.sizes[number] = self.random.choice([(96, 72), (72, 54), (128, 96)])

    def recaption(self):
        self.album.wordings |= dict.fromkeys(self.some(self.album.names), next(self.numbers))

    def change_settings(self):
        key, values = self.random.choice([("seed", [0, 1]), ("extend_vocab", [True, False]), ("max_length", [9, 16])])
        save_settings(self.album.folder, {key: self.random.choice(values)})

    def whole_version(self):
        whole = [path for path in version_folders(self.album.folder).values() if self.is_whole(path)]
        return self.random.choice(whole)

    def is_whole(self, version):
        with suppress(capflow.DataError):
            return not verify_version(version)

    def roll_back(self):
        earlier = self.whole_version()
        roll_back_dataset(self.album.folder, earlier)
        assert list(self.observe().items()) == self.versions[int(earlier.name[1:])]

    def point_back(self):
        if (link := self.album.folder / "latest").is_symlink():
            target = self.whole_version().name
            link.unlink()
            link.symlink_to(target)

    def clean(self):
        clean_dataset(self.album.folder, self.random.randint(1, 2))

    def copy(self):
        target = self.album.root / f"copy{next(self.numbers)}"
        ignored = shutil.ignore_patterns(*self.random.choice([[".capflow"], []]))
        self.album.folder = shutil.copytree(self.album.folder, target, self.random.random() < 0.5, ignored)

    def damage(self):
        """The next build mends it, or names a file that a copy then restores."""
        folder, before = self.album.folder, self.observe()
        backup = shutil.copytree(folder, self.album.root / f"backup{next(self.numbers)}", symlinks=True)
        pattern = self.random.choice(["v*/history/*", "v*/history/*", "v*/*.json", "v*/**/*", "*/**/*"])
        files = sorted(path for path in folder.glob(pattern) if path.is_file() and path.stat().st_size)
        for path in self.random.sample(files, 2):
            self.random.choice([Path.unlink, spoil, lambda path: spoil(path, b"")])(path)
        for version in version_folders(folder).values():
            self.is_whole(version)
        try:
            self.build(before)
        except capflow.DataError as fault:
            assert [finding.code for finding in fault.findings] == ["damaged-file"]
            named = Path(fault.findings[0].file)
            assert not named.exists() or named.read_bytes() != (backup / named.relative_to(folder)).read_bytes()
            self.album.folder = backup

    def kill(self):
        renames = iter(range(self.random.randint(0, 4), -1, -1))

        def dying(real):
            def rename(source, target):
                if Path(target).parent == self.album.folder and Path(target).suffix != ".toml" and not next(renames):
                    raise Killed
                real(source, target)

            return rename

        self.add()
        with self.monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(os, "rename", dying(os.rename))
            patch.setattr(os, "replace", dying(os.replace))
            self.album.build()

    def observe(self):
        """Hold what is served now against all that was served before."""
        splits, dataset = self.album.splits(), self.album.dataset
        assert self.versions.setdefault(dataset.version, list(splits.items())) == list(splits.items())
        seed = read_manifest(self.album.folder / f"v{dataset.version}").settings["seed"]
        known, tokens = self.splits.setdefault(seed, {}), self.tokens.setdefault(seed, {})
        assert {number: known.setdefault(number, split) for number, split in splits.items()} == splits
        assert all(tokens.setdefault(at, token) == token for at, token in enumerate(dataset.vocab.tokens))
        return splits

    def build(self, before):
        self.album.build()
        after = self.observe()
        assert after.keys() == self.album.names.keys() and self.is_whole(self.album.folder / "latest")
        survivors = [number for number in before if number in after]
        assert [number for number in after if number in before] == survivors
        # A picture that takes the name of one that left replaces it. The others follow, so no survivor moves back.
        assert all(list(after).index(number) <= list(before).index(number) for number in survivors)


EDITS = [Life.add, Life.remove, Life.bring_back, Life.reorder, Life.rename, Life.convert, Life.recaption]
EVENTS = [Life.change_settings] * 2 + [Life.roll_back, Life.point_back, Life.clean, Life.copy, Life.damage, Life.kill]


@pytest.mark.parametrize(
    ("seed", "steps"), [(1, 5), *(pytest.param(n, 8, marks=pytest.mark.slow) for n in range(2, 5))]
)
def test_no_split_or_token_id_ever_changes(tmp_path, monkeypatch, seed, steps):
    monkeypatch.setattr(shard, "SHARD_CAPTIONS", 6)
    life = Life(tmp_path, seed, monkeypatch)
    life.build({})
    for _ in range(steps):
        for step in [*life.random.sample(EDITS, 2), *life.random.sample(EVENTS, 2)]:
            print(step.__name__)
            step(life)
        life.build(life.observe())
    shutil.rmtree(life.album.folder / ".capflow")
    version = life.album.dataset.version
    life.build(life.observe())
    assert life.album.dataset.version == version
