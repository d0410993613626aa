"""What a check found."""

from typing import Literal, NamedTuple

from gpubus.model.errors import GpubusError


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


def failure(check: str, error: GpubusError, fix: str) -> Finding:
    """An error's own advice follows its first line."""
    detail, _, advice = str(error).partition("\n")
    return Finding(check, "fail", detail, advice or fix)
