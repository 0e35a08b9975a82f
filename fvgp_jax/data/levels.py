"""The levels of a category, and the codes that stand for them in x.

A code depends on its level alone, so tables that were read apart agree, also under jit and for
levels that training never saw. Codes have no order: they are only ever compared for equality.
"""

import datetime
import hashlib
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fvgp_jax._base.arrays import Array, namespace

type Level = str | float
type Categories = tuple[int, ...]  # the numbers of the columns that hold codes

# Codes of text lie between -2⁵² and -2²⁰. That tells them from numbers given by mistake, and the
# 32 exponents add five bits to the 23 that float32 keeps of the hash.
_LEAST_EXPONENT, _EXPONENTS = 20, 32

_NUMBER = r"[-+]?[$€£]?(\d[\d,]*\.?\d*|\.\d+)([eE][-+]?\d+)?%?"
_DATE = r"(\d{4}[-/]\d\d?([-/]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([T ]\d.*)?"
_MONTH = r"(\d\d?[- ])?(Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?[- ](\d\d?, )?\d{4}"
_NUMBER_OR_TIME = re.compile(rf"{_NUMBER}|{_DATE}|{_MONTH}|\d\d?:\d\d(:[\d.]+)?")


def as_level(value: Any) -> Level | None:
    """A number that a float holds exactly, or else text; None for a missing value."""
    if isinstance(value, str | bytes):
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    if value is None or str(value) in ("<NA>", "NaT", "nan"):
        return None
    if isinstance(value, datetime.date | np.datetime64) and not getattr(value, "tzinfo", None):
        return str(np.datetime_as_string(np.datetime64(value), "auto"))  # the same in any unit
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return float(value) if isinstance(value, numbers.Real) and float(value) == value else str(value)


def code_of(level: Level) -> float:
    """A number is its own code, and text has a hash of 57 bits."""
    if not isinstance(level, str):
        return level + 0.0  # -0.0 is 0.0
    digest = hashlib.blake2b(level.encode(errors="surrogatepass"), digest_size=8).digest()
    fraction, exponent = divmod(int.from_bytes(digest), _EXPONENTS)
    return -math.ldexp(1 + fraction * _EXPONENTS / 2**64, _LEAST_EXPONENT + exponent)


def encoded(entries: Sequence[Any]) -> tuple[np.ndarray, tuple[Level, ...]]:
    """The entries' codes, (N,), with NaN for missing ones; and the levels as they first appear."""
    found = [as_level(entry) for entry in entries]
    codes = {level: code_of(level) for level in dict.fromkeys(found) if level is not None}
    return np.array([np.nan if level is None else codes[level] for level in found]), tuple(codes)


def could_be_text(codes: np.ndarray) -> bool:
    """Whether these numbers are all codes of text, or missing."""
    return not (codes > -(2.0**_LEAST_EXPONENT)).any()


def spelled_numbers(levels: Sequence[Level]) -> list[str]:
    """The text that reads as numbers or times, if most does: a stray "n/a" changes nothing."""
    found = [text for text in map(str, levels) if _NUMBER_OR_TIME.fullmatch(text.strip())]
    return found if 2 * len(found) > len(levels) else []


def first_rows(codes: Array, known: Array) -> Array:
    """For codes, (M,), the first row of `known`, (N,), that holds each; -1 if none does.

    Unlike the codes, these numbers stay the same when the levels are renamed.
    """
    xp = namespace(codes, known)
    known = xp.asarray(known)
    order = xp.argsort(known, stable=True)
    rows = order[xp.minimum(xp.searchsorted(known[order], codes), len(known) - 1)]
    return xp.where(known[rows] == codes, rows, -1)


def is_category(categories: Categories, width: int) -> np.ndarray:
    """Booleans, (width,), that mark those columns."""
    return np.isin(np.arange(width), categories)


def without_codes(x: Array, categories: Categories) -> Array:
    """x, (N, D), with 0 in place of every code. A missing level stays NaN."""
    return x * ~is_category(categories, x.shape[1])[None] if categories else x
