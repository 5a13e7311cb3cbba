"""A folder of pictures with a `.txt` beside each. Every line of it that is not empty is a caption."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from capflow.captions.arrays import text_array
from capflow.captions.draft import Draft, Place, entry_table, not_captions
from capflow.captions.forms.naming import PICTURE_NAME
from capflow.errors import DataError
from capflow.files import read_text
from capflow.findings import Finding, error, warning

_TABLE_NAME = re.compile(r"\.(?:jsonl?|[ct]sv|xlsx|parquet|txt)(?:\.gz)?$", re.IGNORECASE)


def read_folder(folder: Path, encoding: str | None) -> Draft:
    findings: list[Finding] = []
    names = sorted(_files(folder, findings))
    notes = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    pictures = [name for name in names if PICTURE_NAME.search(name)]
    note_of = [notes.get(name) or notes.get(PICTURE_NAME.sub("", name)) for name in pictures]
    if not any(note_of):
        tables = [name for name in names if _TABLE_NAME.search(name)]
        remedy = f"give the captions file itself, such as {folder / tables[0]}" if tables else "add the .txt files"
        raise not_captions(folder, "a folder in which no picture has a .txt beside it", remedy)
    for stray in sorted(set(notes.values()) - set(note_of)):
        message = f"{stray} has no picture beside it and is not read; add the picture, or correct the name"
        findings.append(warning("stray-text-file", message, file=folder / stray))

    texts, owners, places, unread = [], [], [], 0
    for owner, note in enumerate(note_of):
        if note is None:
            continue
        try:
            lines = re.split("\r\n?|\n", read_text(folder / note, encoding))
        except DataError as fault:
            findings += fault.findings
            unread += 1
            continue
        filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
        for number, line in filled or [(1, "")]:
            texts.append(line)
            owners.append(owner)
            places.append((note, number))
    absent = [None] * len(pictures)
    return Draft(
        form="folder",
        entries=entry_table(pictures, absent, absent, {}),
        entry_place=lambda entry: Place(folder / pictures[entry], None, None),
        owners=np.array(owners, np.int64),
        texts=pa.chunked_array([text_array(texts)]),
        caption_ids=pa.nulls(len(texts), pa.int64()),
        caption_place=lambda caption: Place(folder / places[caption][0], places[caption][1], None),
        holds_pictures=True,
        unread_captions=unread,
        findings=findings,
    )


def _files(folder: Path, findings: list[Finding]) -> Iterator[str]:
    """Relative names, without hidden files and the `__MACOSX` folders that unpacked archives leave."""

    def unreadable(fault: OSError) -> None:
        message = f"cannot be listed ({fault.strerror}); check its permissions, or pass --skip-bad"
        findings.append(error("unreadable-file", message, file=fault.filename))

    seen = set()
    for parent, children, files in os.walk(folder, onerror=unreadable, followlinks=True):
        # A link may lead back to a folder that was already listed.
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        children[:] = sorted(name for name in children if is_new and name[0] != "." and name != "__MACOSX")
        prefix = Path(parent).relative_to(folder)
        for name in [(prefix / file).as_posix() for file in files if is_new and file[0] != "."]:
            readable = name.encode(errors="replace").decode()
            if readable == name:
                yield name
            else:
                message = f"the name {readable} is not UTF-8; rename the file, or pass --skip-bad"
                findings.append(error("bad-encoding", message, file=folder))
