"""Refusing, before any work is done, a call that would exhaust the memory."""

# Of the exact solver, by default: in compiled code, and where LAPACK works in one N × N array.
MAX_POINTS, MAX_POINTS_IN_PLACE = 15_000, 30_000


def gradient_memory(points: int) -> float:
    """The bytes that the exact likelihood's gradient needs: five N × N arrays."""
    return 40.0 * points**2


def points_for(memory: float) -> int:
    """The `max_points` of an exact solver that allows a call so many bytes."""
    return int((memory / gradient_memory(1)) ** 0.5) + 1


MAX_MEMORY = gradient_memory(MAX_POINTS)  # 9 GB, which is the limit of every other call too


def require_memory(numbers: float, call: str, advice: str, limit: float = MAX_MEMORY) -> None:
    """Refuse a call that would hold more `numbers`, of 8 bytes each, than fit the limit."""
    if 8 * numbers > limit:
        raise ValueError(
            f"{call} would need {8e-9 * numbers:,.1f} GB, and the limit is {1e-9 * limit:,.1f} GB. "
            f"{advice}"
        )
