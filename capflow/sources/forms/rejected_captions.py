"""Captions that their own source marks as bad, as VizWiz does."""

import re
import shlex

import numpy as np
import pyarrow as pa

from capflow.records.arrays import filled
from capflow.records.caption_table import FIELD_PREFIX
from capflow.sources.draft import Draft, and_more

_MARK = re.compile(r"(?:is_?)?(?:rejected|precanned|spam)", re.IGNORECASE)


def warn_of_rejected(draft: Draft) -> Draft:
    for key, column in draft.caption_fields.items():
        name = key.removeprefix(FIELD_PREFIX)
        if _MARK.fullmatch(name) and column.type in (pa.bool_(), pa.int64()):
            marked = np.flatnonzero(filled(column))
            if len(marked):
                cause = f"{and_more('this caption', len(marked))} is marked {name}"
                remedy = f"to leave such captions out, pass --where {shlex.quote(f'{name} is not true')}"
                draft.findings.append(draft.caption_places[marked[0]].warning("rejected-captions", cause, remedy))
    return draft
