"""Putting the report together. Users' text reaches the page as JSON, and its script only ever sets it as text."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path

import msgspec

from capflow.exports.report.content import report_content
from capflow.files import replacing
from capflow.versions.verifier import naming_damage


def write_report(version: Path, path: Path) -> None:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    with naming_damage(version):
        shown = report_content(version)
    # With no `<` in it, the JSON can neither end its element nor open a comment.
    content = msgspec.json.encode(shown).decode().replace("<", "\\u003c")
    policy = f"default-src 'none'; img-src data:; style-src {_allowed(style)}; script-src {_allowed(script)}"
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>capflow report</title><style>{style}</style></head>"
        "<body><main><noscript>This report needs JavaScript.</noscript></main>"
        f'<script type="application/json" id="content">{content}</script><script>{script}</script></body></html>\n'
    )
    with replacing(path) as scratch:
        scratch.write_bytes(page.encode())


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
