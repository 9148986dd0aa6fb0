"""Decides when two spellings mean the same category or class.

Within one file, spellings may differ only in case and spacing, since `1.1` and `1.10` may be two
different codes. Between files, an export may have changed more. Such spellings are matched only if
nothing else could be meant. For example, a spreadsheet's `7` matches the code `007`, unless `7` is
a code too.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal

from fewsync.data.encoder import Categories

# These mean an empty cell in a column of numbers, in upper or lower case. In a column of text, "NA"
# may be Namibia and "None" may be a dose.
_DASHES = ("-", "--", "–", "—")
MAYBE_EMPTY = ("na", "n/a", "n.a.", "nan", "none", "null", "nil", "missing", ".", *_DASHES)

TRUTHS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "1,0": 1}
TRUTHS |= {"false": 0, "no": 0, "0": 0, "0.0": 0, "0,0": 0}
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,3})?")
CODE = r"0\d.*|\d+[eE]\d+|\d*[.,]\d*[1-9]0+"
"""Matches numbers in forms that a program would shorten, such as 007, 1E3 and 1.10."""


def clean_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def fold(text: object) -> str:
    """Returns a key that is equal for texts that differ only in case, spacing or letter width."""
    return clean_name(unicodedata.normalize("NFKC", str(text))).casefold()


def label_key(text: str) -> str:
    """Returns a key that ignores case in a word, but keeps it in a short code such as "Aa"."""
    folded = fold(text)
    return folded if len(text) > 2 or folded == "no" else text


def truths(names: Collection[str]) -> dict[str, int]:
    """Maps each folded spelling of true and false to 1 or 0, if `names` are all such spellings.

    Empty cells are ignored. If there is any other name, the result is empty. A single letter counts
    only if its opposite or both full words occur too, since F may mean female and N north.
    """
    own = set(map(fold, names)) - {"", *MAYBE_EMPTY}
    meanings = dict(TRUTHS)
    for true, false in (("yes", "no"), ("true", "false")):
        if {true[0], false[0]} <= own or {true, false} <= own:
            meanings |= {true[0]: 1, false[0]: 0}
    return meanings if own <= meanings.keys() else {}


def loose_key(name: str) -> Decimal | str:
    """Returns a key that is equal for spellings that an export may swap, such as 007, 7 and 7.0."""
    text = fold(name)
    if text in MAYBE_EMPTY:
        return ""
    if not _NUMBER.fullmatch(text):
        return text.removesuffix(".")
    text = text.replace(",", ".")
    # 1.000 may mean one thousand, so it stays as text.
    return text if re.fullmatch(r"[-+]?[1-9]\d?\d?\.000", text) else Decimal(text)


def is_code(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name) and re.fullmatch(CODE, name))


def label_name(value: object) -> str:
    """Returns a label as text. A whole float loses its decimal point, so 7.0 gives "7"."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def names_of(known: Categories) -> list[str]:
    return ["" if label is None else label_name(label) for label in known.labels]


def match(names: Sequence[str], known: Categories) -> list[int]:
    """Returns each name's index among the `known` labels, or -1. Names are matched separately."""
    texts = names_of(known)
    index_of = {text: at for at, text in enumerate(texts)}
    exact = {label_key(text): at for at, text in enumerate(texts)}
    exact |= {label_key(alias): index_of.get(name, -1) for alias, name in known.aliases}
    exact |= index_of
    meanings = truths(texts)

    def key(name: str) -> Decimal | str | int:
        return meanings.get(fold(name), loose_key(name))

    alike = defaultdict(list)
    for at, text in enumerate(texts):
        alike[key(text)].append(at)

    def find(name: str) -> int:
        if (at := exact.get(name, exact.get(label_key(name)))) is not None:
            return at
        if len(found := alike.get(key(name), [])) != 1:
            return -1
        if meanings or key(name) == "" or not isinstance(known.labels[found[0]], str):
            return found[0]
        # An export may shorten 007 to 7, but none turns 7 into 007.
        return -1 if is_code(name) else found[0]

    return list(map(find, names))
