"""How fast a model of GPU is expected to be before any job has run on it. A V100's speed is 1."""

import re

_SPEED_OF_NAME = {"K80": 0.2, "P100": 0.6, "V100": 1.0, "A100": 2.5, "H100": 5.0}


def speed_by_name(model: str) -> float | None:
    """Return the speed of a well-known model, such as "Tesla V100-SXM2-16GB", or else None."""
    words = re.findall(r"[A-Z0-9]+", model.upper())
    return next((_SPEED_OF_NAME[word] for word in words if word in _SPEED_OF_NAME), None)
