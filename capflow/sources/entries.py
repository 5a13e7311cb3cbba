"""Every mention of an image in every source, while paths, splits and keys are settled."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.findings import Finding, Severity
from capflow.records.arrays import filled, in_one_piece, is_given, text_scalar
from capflow.records.tokens import offsets_of
from capflow.sources.draft import Draft, joined_entries, name_of
from capflow.sources.forms.column_roles import PICTURE_NAME
from capflow.sources.limits import MAX_NAME_BYTES
from capflow.sources.places import Place

MALFORMED = "has a file name, id or split that is neither text nor a whole number"
# An extension, an address, or one word of letters and digits such as IMG_0042.
_POSSIBLE_FILE = r"\.\pL\w{0,4}$|://|^\S*(?:\pL\S*\d|\d\S*\pL)\S*$"
_FOOTER_ROWS = 3


class Entries:
    """`usable` turns false for each entry that a check leaves out."""

    def __init__(self, drafts: Sequence[Draft]) -> None:
        table = joined_entries([draft.entries for draft in drafts])
        self.table = table.set_column(0, "file_path", clean_paths(in_one_piece(table["file_path"])))
        self.paths: pa.Array = in_one_piece(self.table["file_path"])
        self.ids: pa.Array = in_one_piece(self.table["id"])
        counts = np.array([len(draft.entries) for draft in drafts])
        self.offsets = offsets_of(counts)
        self.sources = np.repeat(np.arange(len(drafts)), counts)
        self.is_listed_once = np.repeat([draft.lists_images_once for draft in drafts], counts)
        self.is_own_file = np.repeat([draft.holds_pictures for draft in drafts], counts)
        self.usable = np.ones(len(table), np.bool_)
        self.findings: list[Finding] = []
        self._places = [draft.entry_places for draft in drafts]
        self._check_names()
        for source, draft in enumerate(drafts):
            if not draft.lists_images_once and not draft.holds_pictures:
                self._check_stray_rows(self.sources == source)

    def __len__(self) -> int:
        return len(self.usable)

    def place(self, entry: int) -> Place:
        source = int(self.sources[entry])
        return self._places[source][entry - self.offsets[source]]

    def name(self, entry: int) -> str:
        return name_of(self.table, entry)

    def report(self, entry: int, severity: Severity, code: str, fault: str, remedy: str) -> None:
        """`fault` follows the image's name."""
        place, cause = self.place(entry), f"{self.name(entry)} {fault}"
        self.findings.append((place.error if severity == "error" else place.warning)(code, cause, remedy))

    def reject(self, faulty: NDArray[np.bool_], code: str, fault: str, remedy: str) -> None:
        for entry in np.flatnonzero(faulty & self.usable).tolist():
            self.report(entry, "error", code, fault, remedy)
        self.usable &= ~faulty

    def _check_names(self) -> None:
        self.reject(filled(self.table["malformed"]), "bad-record", MALFORMED, "correct it")
        self.reject(~is_given(self.paths) & ~is_given(self.ids), "no-image", "names no image", "give a file name or id")
        for names in (self.paths, self.ids):
            if names.type != pa.int64():
                unfit = filled(pc.match_substring_regex(names, r"[\x00-\x1f]"))
                unfit = unfit | (filled(pc.binary_length(names)) > MAX_NAME_BYTES)
                fault = f"has a control character or over {MAX_NAME_BYTES:,} bytes in its name"
                self.reject(unfit, "bad-record", fault, "correct it")
                rounded = filled(pc.match_substring_regex(names, r"^[1-9](?:[.,][0-9]+)?E\+[0-9]{2}$"))
                fault = "has a name or id that a spreadsheet rounded"
                self.reject(rounded, "bad-record", fault, "import that column as text and save it again")

    def _check_stray_rows(self, of_source: NDArray[np.bool_]) -> None:
        """A few names that no file would have, among pictures. Many of them are a way of naming."""
        named = of_source & self.usable & is_given(self.paths)
        paths = self.paths.filter(pa.array(named))
        is_stray = ~filled(pc.match_substring_regex(paths, _POSSIBLE_FILE))
        if not 0 < is_stray.sum() <= max(_FOOTER_ROWS, len(paths) // 100):
            return
        is_picture = filled(pc.match_substring_regex(paths, f"{PICTURE_NAME.pattern}|://", ignore_case=True))
        if 3 * is_picture.sum() >= 2 * len(paths):
            named[named] = is_stray & ~is_picture
            remedy = "delete the row if it is a total or a note, correct the name"
            self.reject(named, "not-a-picture-name", "is no picture's name, unlike the rest", remedy)


def clean_paths(paths: pa.Array) -> pa.Array:
    r"""` .\photos\\a.jpg` is `photos/a.jpg`. A blank path is null."""
    paths = pc.utf8_trim_whitespace(paths)
    if filled(pc.match_substring_regex(paths, r"\\|\./|//")).any():
        is_address = pc.match_substring_regex(paths, "^[a-z0-9]{2,}://")
        tidy = pc.replace_substring(paths, "\\", "/")
        tidy = pc.replace_substring_regex(tidy, r"([^/])/(?:\.?/)+", r"\1/")
        paths = pc.if_else(is_address, paths, pc.replace_substring_regex(tidy, r"^(?:\./)+", ""))
    is_blank = filled(pc.binary_length(paths), null=1) == 0
    return pc.if_else(pa.array(is_blank), text_scalar(None), paths) if is_blank.any() else paths
