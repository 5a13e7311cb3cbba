"""What the report shows. Every list has a cap, so that the page stays under 10 MB whatever the dataset's size."""

import base64
import io
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from PIL import Image

from capflow.findings import group_by_code
from capflow.images.store import PictureStore
from capflow.records.caption_table import CaptionTable, read_table
from capflow.records.sharded_records import Records
from capflow.records.tokens import Tokens, offsets_of, run_positions
from capflow.splits.leaks import spanning_groups
from capflow.versions.diff import compare_with_earlier
from capflow.versions.manifest import read_findings, read_manifest
from capflow.vocab.label_file import LabelFile
from capflow.vocab.labels import encode_whole
from capflow.vocab.storage import load_vocabulary

GALLERY_BYTES = 6_500_000
LEAK_BYTES = 1_500_000
MOST_IMAGES = 2000
MOST_CAPTIONS = 10
MOST_CHARACTERS = 400
MOST_TOKENS = 100
MOST_FINDINGS = 20
THUMBNAIL_SIDE = 128

Content = dict[str, Any]


def report_content(version: Path) -> Content:
    manifest, table = read_manifest(version), Records.open(version).read()
    lengths = read_table(version / "lengths.arrow")
    cards = _Cards(version, table)
    changes = compare_with_earlier(version)
    return {
        "name": manifest.name,
        "version": manifest.version,
        "created": manifest.created,
        "counts": manifest.counts,
        "maxLength": manifest.max_length,
        "splits": [_split(version, name, table, lengths) for name in manifest.counts.splits],
        "lengths": np.bincount(np.asarray(lengths["tokens"])).tolist()[:20_000],
        "vocabulary": _vocabulary(cards),
        "findings": [
            {"code": group[0].code, "count": len(group), "first": [_short(str(f)) for f in group[:MOST_FINDINGS]]}
            for group in group_by_code(read_findings(version))
        ],
        "leaks": _leaks(table, cards),
        "diff": changes and {"since": f"v{changes.old}", "lines": [*map(_short, changes.lines())]},
        "gallery": _gallery(table, cards),
    }


def _short(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"


def _size(content: object) -> int:
    encoded = msgspec.json.encode(content)
    return len(encoded) + 5 * encoded.count(b"<")


def _split(version: Path, name: str, table: CaptionTable, lengths: pa.Table) -> Content:
    positions = np.load(version / "splits" / f"{name}.npy")
    rows = run_positions(table.caption_offsets[positions], table.caption_counts[positions])
    sums = {column: int(np.asarray(lengths[column])[rows].sum()) for column in ("tokens", "unknown", "cut")}
    return {"name": name, "images": len(positions), "captions": len(rows), **sums}


def _vocabulary(cards: "_Cards") -> Content:
    vocabulary, rows = cards.vocabulary, cards.rows
    uses = np.zeros(len(vocabulary) + 1, np.int64)
    for start in range(0, len(rows), 1 << 16):
        uses += np.bincount(rows[start : start + (1 << 16)].ravel(), minlength=len(uses))
    order = np.argsort(-uses[1:], kind="stable")
    covered = np.cumsum(uses[1:][order]) / max(uses[1:].sum(), 1)
    steps = [10**power for power in range(1, 7) if 10**power < len(order)] + [len(order)]
    return {
        "size": len(vocabulary),
        "kind": "words" if vocabulary.codes is None else "BPE pieces",
        "fingerprint": vocabulary.fingerprint,
        "rare": int((uses[1:] < 5).sum()),
        "coverage": [(step, float(covered[step - 1])) for step in steps],
        "commonest": [(_short(vocabulary.tokens[at]), int(uses[at + 1])) for at in order[:30]],
    }


def _leaks(table: CaptionTable, cards: "_Cards") -> Content | None:
    if "duplicate_group" not in table.images.column_names:
        return None
    partitions = table.images["partition"]
    groups, shown, size = spanning_groups(table.images["duplicate_group"], partitions), [], 0
    for positions in groups[:100]:
        one_of_each = {partitions[position].as_py(): position for position in reversed(positions)}
        copies = cards.of(np.array(list(dict.fromkeys([*sorted(one_of_each.values()), *positions]))[:4]))
        if (size := size + _size(copies)) > LEAK_BYTES:
            break
        shown.append(copies)
    return {"count": len(groups), "shown": shown}


def _gallery(table: CaptionTable, cards: "_Cards") -> list[Content]:
    """As many images as fit, from all over the dataset, in its order."""
    count = len(table.images)
    candidates = np.random.default_rng(0).permutation(
        np.linspace(0, count - 1, min(count, MOST_IMAGES), dtype=np.int64)
    )
    gallery: dict[int, Content] = {}
    size = 0
    for batch in np.array_split(candidates, -(-len(candidates) // 500)):
        for position, card in zip(batch.tolist(), cards.of(batch), strict=True):
            if (size := size + _size(card)) > GALLERY_BYTES:
                return [gallery[position] for position in sorted(gallery)]
            gallery[position] = card
    return [gallery[position] for position in sorted(gallery)]


class _Cards:
    """An image with its picture, its captions and their tokens."""

    def __init__(self, version: Path, table: CaptionTable) -> None:
        self.vocabulary = load_vocabulary(version / "vocab.json")
        self.rows = LabelFile(version / "labels.h5").rows
        self._table = table
        store = PictureStore(version / "pictures") if "picture" in table.images.column_names else None
        self._store = store if store is not None and store.size else None

    def of(self, positions: np.ndarray) -> list[Content]:
        table = self._table
        counts = np.minimum(table.caption_counts[positions], MOST_CAPTIONS)
        rows = run_positions(table.caption_offsets[positions], counts)
        texts = table.captions["text"].take(rows).to_pylist()
        captions = [(_short(text), tokens) for text, tokens in zip(texts, self._tokens(rows), strict=True)]
        starts = offsets_of(counts).tolist()
        return [
            {
                "name": _short(image["key"]),
                "id": _short(str(image["id"])),
                "split": image["partition"],
                "picture": self._thumbnail(image),
                "captions": captions[starts[number] : starts[number + 1]],
                "more": image["caption_count"] - int(counts[number]),
            }
            for number, image in enumerate(table.images.take(positions).to_pylist())
        ]

    def _tokens(self, rows: np.ndarray) -> list[list[str]]:
        """As the label file has them. Only a full row may have lost a tail, which is then spelled again."""
        names, stored = ["", *self.vocabulary.tokens], self.rows[rows, :MOST_TOKENS]
        tokens = [[names[number] for number in row if number] for row in stored.tolist()]
        full = np.flatnonzero(stored[:, -1])
        whole = encode_whole(self.vocabulary, Tokens.from_lists(self._table.tokens[row] for row in rows[full]))
        for number, position in enumerate(full):
            tokens[position] = whole[number][:MOST_TOKENS]
        return tokens

    def _thumbnail(self, image: dict[str, Any]) -> str | None:
        if self._store is None:
            return None
        picture = Image.fromarray(self._store.read([image["picture"]])[0].transpose(1, 2, 0))
        picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        picture.save(encoded := io.BytesIO(), "JPEG", quality=70, optimize=True)
        return base64.b64encode(encoded.getvalue()).decode()
