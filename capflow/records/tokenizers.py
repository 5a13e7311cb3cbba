"""The named rules that turn raw text into tokens.

No rule looks across a space: the tokens of `a + " " + b` are those of `a`, then those of `b`.
`column_tokenizer.py` relies on that to tokenise each distinct piece once.
"""

import re
import string
import unicodedata
from collections.abc import Callable

from capflow.errors import UsageError

# Raise a number when a rule's output changes: vocabularies store it.
TOKENIZER_VERSION = {"words": 1, "neuraltalk2": 1, "whitespace": 1, "chars": 1}

HAN_OR_KANA = re.compile(
    "[\u3005-\u3007\u3021-\u3029\u3038-\u303b\u3041-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\uff66-\uff9d\U0001aff0-\U0001b16f\U00020000-\U0003ffff]"
)
_HALF_WIDTH_VOICING_MARKS = "\uff9e\uff9f"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Kinds(dict[int, str]):
    """Code point to kind: w(ord), h(an or kana), m(ark), apostrophe, space or o(ther).

    `re` has no classes for marks or scripts, so patterns are matched against the string of kinds.
    """

    def __missing__(self, point: int) -> str:
        character = chr(point)
        category = unicodedata.category(character)[0]
        if category == "M" or character in _HALF_WIDTH_VOICING_MARKS:
            kind = "m"
        elif category not in "PS" and HAN_OR_KANA.match(character):
            kind = "h"
        elif category in "LN":
            kind = "w"
        elif character in "'’":
            kind = "'"
        else:
            kind = " " if character.isspace() else "o"
        self[point] = kind
        return kind


_KINDS = _Kinds()
_WORD = re.compile("hm*|w[wm]*(?:'w[wm]*)*")
_CHARACTER = re.compile("[^ ]m*")


def _matches(pattern: re.Pattern[str], text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text)
    return [text[match.start() : match.end()] for match in pattern.finditer(text.translate(_KINDS))]


def _words(text: str) -> list[str]:
    text = text.lower().strip()
    if text.isascii() and text.isalnum():
        return [text]
    return [word.replace("'", "").replace("’", "") for word in _matches(_WORD, text)]


_RULES: dict[str, Callable[[str], list[str]]] = {
    "words": _words,
    "neuraltalk2": lambda text: text.lower().translate(_NO_PUNCTUATION).split(),
    "whitespace": str.split,
    "chars": lambda text: _matches(_CHARACTER, text),
}


def rule_named(tokenizer: str) -> Callable[[str], list[str]]:
    if tokenizer not in _RULES:
        raise UsageError(f"tokenizer is {tokenizer!r}; use one of {', '.join(_RULES)}")
    return _RULES[tokenizer]


def tokenize(text: str, tokenizer: str) -> list[str]:
    """With `words`, "A man's well-lit café." gives a, mans, well, lit, café."""
    return rule_named(tokenizer)(text)
