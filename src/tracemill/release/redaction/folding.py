"""Gives one spelling to texts that differ only in case, Unicode form or kind of space, quote or dash."""

import re
import unicodedata
from functools import lru_cache

INVISIBLE = "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
_ALIKE = str.maketrans(
    dict.fromkeys('"`´‘’‚‛ʼ“”„‟«»「」', "'") | dict.fromkeys("‐‑‒–—−", "-") | dict.fromkeys(INVISIBLE, "")
)
_MARK = "[\u0300-\u036f\u3099\u309a]"
# Words of ASCII, which folding leaves as long as they are; or a gap; or one letter with its accents.
UNIT = re.compile(rf"([!-~]+(?: [!-~]+)*)(?!{_MARK})|\s[\s{INVISIBLE}]*|.{_MARK}*", re.DOTALL)


def folded(text: str) -> str:
    """Returns the spelling that all variants of a text share."""
    return "".join(folded_unit(unit[0]) for unit in UNIT.finditer(text))


@lru_cache(4096)
def folded_unit(unit: str) -> str:
    """Folds one match of `UNIT` into capitals. Small letters would not do, since one can depend on its neighbours."""
    return " " if unit[0].isspace() else unicodedata.normalize("NFKD", unit.translate(_ALIKE)).upper()
