from itertools import islice

import pytest

from capflow.errors import UsageError
from capflow_tests.loading.album import assert_matches, plain

WORKERS = [
    {},
    {"num_workers": 2, "multiprocessing_context": "fork"},
    pytest.param(
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}, marks=pytest.mark.slow
    ),
]


@pytest.mark.parametrize("options", WORKERS, ids=["none", "fork", "spawn"])
def test_workers_change_neither_batches_nor_state(torch, album, options):
    reference, loader = (album.loader("train", batch_size=3, rank=1, world_size=2) for _ in range(2))
    batches, random_state = loader.torch(**options), torch.get_rng_state()
    assert len(batches) == 4

    (first,) = islice(batches, 1)
    assert (first.images.dtype, first.tokens.dtype, first.valid.dtype) == (torch.uint8, torch.int64, torch.bool)
    assert plain(first) == plain(next(iter(reference)))
    state = loader.state_dict()
    assert state == reference.state_dict()

    expected = [list(map(plain, reference)) for _ in range(2)]
    assert [list(map(plain, batches)) for _ in range(2)] == expected
    loader.load_state_dict(state)
    assert list(map(plain, batches)) == expected[0]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_dataset_under_a_plain_data_loader(torch, album, start):
    items = album.torch_dataset("train", captions_per_image=2)
    seen = []
    for batch in torch.utils.data.DataLoader(items, 5, shuffle=True, num_workers=1, multiprocessing_context=start):
        seen += batch["id"].tolist()
        for image_id, picture, rows in zip(batch["id"], batch["image"], batch["tokens"], strict=True):
            assert_matches(album.vocab, image_id, picture, rows)
    assert sorted(seen) == album.images.id.iloc[album.splits["train"]].tolist()


def test_the_dataset_chooses_captions_as_the_loader_does(album):
    items, loader = album.torch_dataset(captions_per_image=2), album.loader(captions_per_image=2, shuffle=False)
    for epoch in range(2):
        items.set_epoch(epoch)
        (batch,) = loader
        assert [item["tokens"].tolist() for item in items] == batch.tokens.tolist()


def test_options_that_would_change_the_order_are_refused(torch, album):
    with pytest.raises(UsageError, match="shuffle"):
        album.loader().torch(shuffle=True)
