"""Sizes in bytes, as people write them."""

import math
import numbers
import re
from fractions import Fraction

_PREFIXES = "kmgt"
_SIZE = re.compile(
    rf"(?P<number>(\d+\.?\d*|\.\d+)(e\+?\d\d?)?) ?(b|bytes|(?P<unit>[{_PREFIXES}]i?)b?)?"
)


def parse_size(size: object) -> int:
    """Takes a number of bytes, or text such as "512MiB" (powers of 1024) or "1.5 GB" (of 1000)."""
    if isinstance(size, bool) or not isinstance(size, numbers.Real | str):
        raise TypeError(f'a size is a number of bytes or text such as "512MiB", got {size!r}')
    count: float | Fraction = math.nan
    if not isinstance(size, str):
        count = int(size) if isinstance(size, numbers.Integral) else float(size)
    elif match := _SIZE.fullmatch(" ".join(size.lower().replace("_", "").split())):
        count = Fraction(match["number"])
        if unit := match["unit"]:
            count *= (1024 if unit.endswith("i") else 1000) ** (_PREFIXES.index(unit[0]) + 1)
    # A number between 0 and 1 is refused, since it was probably meant as a fraction of the memory.
    if not (count == 0 or 1 <= count < 2**63):
        raise ValueError(
            f'{size!r} is not a size; give a number of bytes, or one with a unit such as "512MiB" '
            'or "1.5GB"'
        )
    return int(count)


def format_size(size: float) -> str:
    """Writes bytes in the largest of MiB, GiB and TiB of which there is at least one."""
    power = max((one for one in (3, 4) if size >= 1024**one), default=2)
    return f"{size / 1024**power:,.{0 if power == 2 else 2}f} {_PREFIXES[power - 1].upper()}iB"
