"""The example that fits a checkpoint to an extended vocabulary, on files laid out as the trainer saves them."""

import pickle
import runpy
from argparse import Namespace

import pytest

from capflow.vocab.learned import LearnedVocabulary

pytestmark = pytest.mark.slow


def test_a_grown_checkpoint_trains_on_and_scores_old_tokens_as_before(tmp_path, repository, torch):
    grow_checkpoint = runpy.run_path(repository / "examples/grow_checkpoint.py")["grow_checkpoint"]
    old, new = LearnedVocabulary(["a", "cat", "UNK"]), LearnedVocabulary(["a", "cat", "UNK", "owl", "fox"])

    def trainer(vocab):
        model = torch.nn.Sequential(torch.nn.Embedding(len(vocab) + 1, 8), torch.nn.Linear(8, len(vocab) + 1))
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer, ids):
        torch.nn.functional.cross_entropy(model(torch.tensor(ids)), torch.tensor(ids)).backward()
        optimizer.step()

    model, optimizer = trainer(old)
    step(model, optimizer, [1, 2])
    (log := tmp_path / "log").mkdir()
    torch.save(model.state_dict(), log / "model.pth")
    torch.save(optimizer.state_dict(), log / "optimizer.pth")
    infos = {"vocab": old.ix_to_word, "opt": Namespace(vocab_size=3), "loader_state_dict": {"train": [0, 1]}}
    (log / "infos_fc.pkl").write_bytes(pickle.dumps(infos))

    grow_checkpoint(log, new, tmp_path / "grown")
    resumed, optimizer = trainer(new)
    resumed.load_state_dict(torch.load(tmp_path / "grown/model.pth"))
    optimizer.load_state_dict(torch.load(tmp_path / "grown/optimizer.pth"))
    torch.testing.assert_close(resumed(torch.arange(4))[:, :4], model(torch.arange(4)))
    step(resumed, optimizer, [4, 5])
    expected = {"vocab": new.ix_to_word, "opt": Namespace(vocab_size=5), "loader_state_dict": None}
    assert pickle.loads((tmp_path / "grown/infos_fc.pkl").read_bytes()) == expected

    with pytest.raises(SystemExit, match="other ids"):
        grow_checkpoint(log, LearnedVocabulary(["cat", "a", "UNK", "owl"]), tmp_path / "other")
