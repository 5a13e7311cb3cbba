import json
import os
import pickle
import random
import threading
from itertools import chain, islice, repeat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import capflow
from capflow.errors import DataError, UsageError
from capflow.loading.preview import preview_batch
from capflow_tests.building import build, build_with_a_word_at_id_0
from capflow_tests.loading.album import build_album, noisy, plain, take

pytestmark = pytest.mark.usefixtures("torch")


def chosen(batches):
    return [batch["caption_rows"].tolist() for batch in batches]


def pictures(batches):
    return {
        image_id: picture.tolist()
        for batch in batches
        for image_id, picture in zip(batch["ids"].tolist(), batch["images"], strict=True)
    }


@given(batch_size=st.integers(1, 25), world_size=st.integers(1, 4), data=st.data())
def test_it_gives_the_batches_of_the_loader(album, batch_size, world_size, data):
    ranks = {"rank": data.draw(st.integers(0, world_size - 1)), "world_size": world_size, "seed": 3}
    batches, loader = album.dataloader("train", batch_size, 2, **ranks), album.loader("train", batch_size, 2, **ranks)
    assert len(batches) == len(loader)
    for _ in range(2):
        for batch, expected in zip(batches, loader, strict=True):
            assert plain(batch[name] for name in expected._fields) == plain(expected)
            assert batches.state_dict() == loader.state_dict()


def test_masks_and_texts(torch, album):
    batches = album.dataloader("val", captions_per_image=3)
    assert isinstance(batches, torch.utils.data.DataLoader)
    (batch,) = batches
    assert batch["positions"].tolist() == album.splits["val"].tolist()
    assert torch.equal(batch["mask"], batch["tokens"] > 0)
    assert batch["texts"] == album.captions.text.to_numpy()[batch["caption_rows"]].tolist()
    assert batch["features"] is None


def test_text_ids_and_no_pixels(tmp_path):
    (tmp_path / "a.csv").write_text("image_id,image,caption,split\nx-1,1.jpg,A Dog.,train\n")
    dataset = capflow.open(build(tmp_path, captions=["a.csv"]))
    (batch,) = dataset.dataloader()
    assert (batch["ids"], batch["texts"], batch["images"]) == (["x-1"], [["A Dog."]], None)
    with pytest.raises(UsageError, match="no pixels"):
        dataset.dataloader(transform=noisy)


def test_a_pretrained_vocabulary_whose_pad_id_is_a_real_token(tmp_path):
    dataset = capflow.open(build_with_a_word_at_id_0(tmp_path))
    (batch,) = dataset.dataloader()
    assert (batch["tokens"].tolist(), batch["mask"].tolist()) == ([[[0, 1, 0, 0]]], [[[True, True, True, False]]])
    assert preview_batch(dataset, "train", 1, 1).captions == [["a dog a"]]
    with pytest.raises(UsageError, match=r"capflow\.open\(\)"):
        capflow.DataLoader(dataset.folder / "info.json", dataset.folder / "labels.h5")


def test_a_loop_after_a_broken_off_one_is_a_whole_new_epoch(album):
    batches, reference = album.dataloader("train", 4), album.dataloader("train", 4)
    epochs = [chosen(reference) for _ in range(3)]
    iter(batches)
    assert chosen(islice(batches, 2)) == epochs[0][:2]
    assert chosen(batches) == epochs[1]
    batches.set_epoch(0)
    assert chosen(islice(batches, 2)) == epochs[0][:2]
    batches.load_state_dict(batches.state_dict())
    assert chosen(batches) == epochs[0][2:]
    assert (batches.epoch, chosen(batches)) == (1, epochs[1])


@given(batch_size=st.integers(1, 22), done=st.integers(0, 12), drop_last=st.booleans())
def test_a_restored_loader_gives_what_the_first_would_have(album, batch_size, done, drop_last):
    first = album.dataloader("train", batch_size, seed=7, drop_last=drop_last)
    stream = chain.from_iterable(repeat(first))
    list(islice(stream, done))
    restored = album.dataloader("train", batch_size, drop_last=drop_last)
    restored.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert chosen(take(pickle.loads(pickle.dumps(restored)), 5)) == chosen(islice(stream, 5))


@pytest.mark.parametrize("trainers_epoch", [0, 2, 3])
def test_a_state_wins_over_the_trainers_numbering(album, trainers_epoch):
    first, restored = album.dataloader("train", 8), album.dataloader("train", 8)
    expected = chosen(take(album.dataloader("train", 8), 12))[7:]
    take(first, 7)
    restored.load_state_dict(first.state_dict())
    seen = []
    for epoch in range(trainers_epoch, trainers_epoch + 2):
        restored.sampler.set_epoch(epoch)
        seen += chosen(restored)
    assert seen == expected


def test_drop_last_leaves_only_full_steps(album):
    batches = album.dataloader("train", 4, drop_last=True, rank=1, world_size=2)
    assert [batch["valid"].tolist() for batch in batches] == [[True] * 4] * len(batches) == [[True] * 4] * 2
    too_few = album.dataloader("val", 5, drop_last=True)
    assert (list(too_few), len(too_few), too_few.epoch) == ([], 0, 1)


def test_a_transforms_randomness_follows_seed_epoch_and_image_alone(torch, album):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    batches = album.dataloader("train", 5, transform=noisy)
    epochs = [pictures(batches), pictures(batches), pictures(album.dataloader(transform=noisy, seed=1))]
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())

    draws = [draw for epoch in epochs for picture in epoch.values() for draw in picture[1:]]
    assert len(set(draws)) == 3 * 22 * 3
    assert {key: row[0] for key, row in epochs[0].items()} == {
        key: np.sum(picture) for key, picture in pictures(album.dataloader()).items()
    }
    ranks = [album.dataloader("train", 3, transform=noisy, rank=rank, world_size=2) for rank in range(2)]
    assert pictures(chain(*ranks)) == epochs[0]


@pytest.mark.parametrize(
    ("start", "transform"), [(None, None), ("fork", noisy), pytest.param("spawn", noisy, marks=pytest.mark.slow)]
)
def test_workers_change_neither_batches_nor_state(album, start, transform):
    workers = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": True}
    batches, reference = (album.dataloader("train", 3, transform=transform, **options) for options in (workers, {}))
    assert pictures(islice(batches, 2)) == pictures(islice(reference, 2))
    state = batches.state_dict()
    assert state == reference.state_dict()
    for _ in range(2):
        assert list(pictures(batches).items()) == list(pictures(reference).items())
        batches.load_state_dict(state)
        reference.load_state_dict(state)


def process_id(picture):
    return os.getpid()


def test_a_transform_runs_in_the_workers(album):
    (batch,) = album.dataloader("val", transform=process_id, num_workers=1)
    assert os.getpid() not in batch["images"].tolist()


def test_a_broken_off_loop_leaves_no_thread(album):
    before = set(threading.enumerate())
    for _ in album.dataloader("train", 2, num_workers=2):
        assert set(threading.enumerate()) - before
        break
    assert not set(threading.enumerate()) - before


def test_a_state_of_other_data_is_refused(album, tmp_path):
    with pytest.raises(DataError, match="other data"):
        capflow.open(build_album(tmp_path, image_size=4)).dataloader().load_state_dict(album.dataloader().state_dict())


@pytest.mark.parametrize(
    "wrong", [{"batch_size": 0}, {"captions_per_image": 0}, {"rank": 1}, {"rank": 2, "world_size": 2}, {"sampler": []}]
)
def test_a_wrong_argument_is_named(album, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        album.dataloader(**wrong)
