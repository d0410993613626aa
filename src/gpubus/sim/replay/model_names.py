"""Tells when two names mean one model of GPU.

A trace, a speeds file and a cluster each spell a model in their own way, as "v100" and "Tesla
V100-SXM2-16GB" do. Names are compared by whole words, so that "A10" does not mean an A100.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations

from gpubus.messages.hosts import UNNAMED_EMULATED_MODEL

MOST_WORDS = 12
_BRANDS = frozenset({"nvidia", "tesla", "geforce"})
_VARIANTS = ("ti", "super", "ada")  # With one of these after it, a name is that of another model.


def is_named(model: str) -> bool:
    return model not in ("", UNNAMED_EMULATED_MODEL)


def named(models: Iterable[str]) -> list[str]:
    return list(filter(is_named, models))


def without_spelling(model: str) -> str:
    """Return a key that is the same for "Tesla K80", "k80" and "K-80"."""
    return "".join(word for word in _words(model) if word not in _BRANDS) or model


def all_meant_by(name: str, models: Sequence[str]) -> list[str]:
    """Return the models whose names contain `name`, or else the one that `name` spells out."""
    return [model for model in models if _is_part(name, model)] or _longest_parts(name, models)


def closest(name: str, models: Sequence[str]) -> str | None:
    """Return the one model that `name` means, or None if it means none or several."""
    found = _longest_parts(name, models) or all_meant_by(name, models)
    return found[0] if len(found) == 1 else None


def _longest_parts(name: str, models: Sequence[str]) -> list[str]:
    if name in models:
        return [name]
    parts = [model for model in models if _is_part(model, name)]
    most_chars = max((len(_run_together(part)) for part in parts), default=0)
    return [part for part in parts if len(_run_together(part)) == most_chars]


def _is_part(part: str, whole: str) -> bool:
    """Whether `part` is some neighbouring words of `whole`, however it is spaced."""
    words = _words(whole)
    before_a_variant = {position for position, word in enumerate(words) if word in _VARIANTS}
    runs = (
        "".join(words[start:end])
        for start, end in combinations(range(len(words) + 1), 2)
        if end not in before_a_variant
    )
    return _run_together(part) in runs


def _run_together(name: str) -> str:
    return "".join(_words(name))


def _words(name: str) -> list[str]:
    # Alibaba's traces write a V100 of 32 GB as V100M32.
    spaced = re.sub(r"(?<=[0-9])(?=m[0-9]+$)", " ", name.casefold())
    return re.findall(r"[^\W_]+", spaced)[:MOST_WORDS]
