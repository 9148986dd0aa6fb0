"""When two spellings are one category or class.

Within a file, only case and spacing may differ, since `1.1` and `1.10` may be two codes. Between
files, an export may have changed more. Such spellings are matched where nothing else could be
meant: a spreadsheet's `7` is the code `007`, unless `7` is a code too.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from decimal import Decimal

from fewsync.data.encoder import Categories
from fewsync.data.raw import label_name

# These are empty among numbers, in any case. Among text, "NA" may be Namibia and "None" a dose.
_DASHES = ("-", "--", "–", "—")
MAYBE_EMPTY = ("na", "n/a", "n.a.", "nan", "none", "null", "nil", "missing", ".", *_DASHES)

TRUTHS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "1,0": 1}
TRUTHS |= {"false": 0, "no": 0, "0": 0, "0.0": 0, "0,0": 0}
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d{1,3})?")
CODE = r"0\d.*|\d+[eE]\d+|\d*[.,]\d*[1-9]0+"
"""Numbers in forms that a program would shorten, such as 007, 1E3 and 1.10."""


def clean_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def fold(text: object) -> str:
    """The same for texts that differ only in case, spacing or the width of their letters."""
    return clean_name(unicodedata.normalize("NFKC", str(text))).casefold()


def label_key(text: str) -> str:
    """Case is a slip in a word, but it has meaning in a short code such as "Aa"."""
    folded = fold(text)
    return folded if len(text) > 2 or folded == "no" else text


def truths(names: Collection[str]) -> dict[str, int]:
    """Each folded way to write true or false, if that is all that `names` hold, gaps aside.

    A letter counts only beside its opposite or its word, since F may be female and N north.
    """
    own = set(map(fold, names)) - {"", *MAYBE_EMPTY}
    meanings = dict(TRUTHS)
    for true, false in (("yes", "no"), ("true", "false")):
        if {true[0], false[0]} <= own or {true, false} <= own:
            meanings |= {true[0]: 1, false[0]: 0}
    return meanings if own <= meanings.keys() else {}


def loose_key(name: str) -> Decimal | str:
    """The same for spellings that exports turn into each other."""
    text = fold(name)
    if text in MAYBE_EMPTY:
        return ""
    if not _NUMBER.fullmatch(text):
        return text.removesuffix(".")
    text = text.replace(",", ".")
    return text if re.fullmatch(r"[-+]?[1-9]\d?\d?\.000", text) else Decimal(text)  # Or thousands.


def is_code(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name) and re.fullmatch(CODE, name))


def names_of(known: Categories) -> list[str]:
    return ["" if label is None else label_name(label) for label in known.labels]


def match(names: Sequence[str], known: Categories) -> list[int]:
    """For each of `names`, its index among `known`, or -1. No name affects another's answer."""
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
