"""The timing rule for a unit of work with a time budget."""

SHORTEST_S = 1e-6


def duration_s(compute_s: float, budget_s: float) -> float:
    """A unit of work lasts its budget, or its compute time when that is longer; never zero."""
    return max(compute_s, budget_s, SHORTEST_S)
