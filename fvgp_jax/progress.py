"""Progress bars for long work."""

import sys
from typing import Any


def progress(total: int | None, label: str) -> Any:
    """A tqdm bar that appears after two seconds, and only on a terminal or in a notebook."""
    from tqdm import tqdm

    watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    return tqdm(total=total, desc=label, delay=2, leave=False, disable=not watched)
