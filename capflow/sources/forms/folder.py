"""A folder of pictures with a `.txt` beside each. Every line of it that is not empty is a caption."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from capflow.errors import DataError
from capflow.files import read_text
from capflow.findings import Finding, error, warning
from capflow.records.arrays import text_array
from capflow.sources.draft import Draft, entry_table, not_captions
from capflow.sources.forms.column_roles import PICTURE_NAME
from capflow.sources.places import Place, Places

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

    texts, owners, files, numbers, unread = [], [], [], [], 0
    for owner, note in enumerate(note_of):
        if note is None:
            continue
        try:
            lines = re.split("\r\n?|\n", read_text(folder / note, encoding))
        except DataError as fault:
            findings += [Place(folder / note, f.line, None).error(f.code, f.cause, f.remedy) for f in fault.findings]
            unread += 1
            continue
        filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
        for number, line in filled or [(1, "")]:
            texts.append(line)
            owners.append(owner)
            files.append(note)
            numbers.append(number)
    absent = [None] * len(pictures)
    return Draft(
        form="folder",
        entries=entry_table(pictures, absent, absent, {}),
        entry_places=Places.of(folder, members=pictures),
        owners=np.array(owners, np.int64),
        texts=pa.chunked_array([text_array(texts)]),
        caption_ids=pa.nulls(len(texts), pa.int64()),
        caption_places=Places.of(folder, members=files, lines=numbers),
        holds_pictures=True,
        unread_captions=unread,
        findings=findings,
    )


def _files(folder: Path, findings: list[Finding]) -> Iterator[str]:
    """Relative names, without hidden files and the `__MACOSX` folders that unpacked archives leave."""

    def unreadable(fault: OSError) -> None:
        cause = f"cannot be listed ({fault.strerror})"
        findings.append(error("unreadable-file", cause, "check its permissions", skippable=True, file=fault.filename))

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
                cause = f"the name {readable} is not UTF-8"
                findings.append(error("bad-encoding", cause, "rename the file", skippable=True, file=folder))
