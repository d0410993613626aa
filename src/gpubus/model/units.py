"""Durations and sizes, as people type and read them."""

import re

from gpubus.messages.limits import MAX_DURATION_S, MAX_GPUS
from gpubus.model.errors import InputError

_NUMBER = r"(?:[0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: object) -> float:
    """Return the seconds in a number, or in text such as 90, 90s, 5m, 1h30m, 2d or 01:30:00."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds: float | None = value
    else:
        seconds = _seconds_in(value.strip().lower()) if isinstance(value, str) else None
    if seconds is None or not 0 <= seconds <= MAX_DURATION_S:
        raise InputError(
            f"{value!r} is not a duration that gpubus takes.\n"
            "Write it as 90, 90s, 5m, 1h30m, 2d or 01:30:00, up to 10 years."
        )
    return float(seconds)


def _seconds_in(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    # Two fields are refused: 1:30 is minutes to some people and hours to others.
    if clock := re.fullmatch(r"([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    term = rf"({_NUMBER}) ?(ms|[smhd]) ?"
    if re.fullmatch(f"(?:{term}){{1,5}}", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(term, text))
    return None


def parse_size(value: object) -> int:
    """Return the bytes in text such as 512M, 10G, 10GB or 10GiB. Every unit is binary."""
    size = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])(?:i?b)?|b)?", str(value).strip().lower())
    count = int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " ")) if size else None
    if count is None or count > 2**50:
        raise InputError(f"{value!r} is not a size up to 1024T.\nWrite it as 512M, 10G or 10GiB.")
    return count


def parse_gpu_shape(value: object) -> tuple[int, int | None]:
    """Return a count of GPUs, and the memory of each if given, from text such as 4 or 4x24G."""
    shape = re.fullmatch(r"([0-9]{1,9})(?:x(.+[a-z]))?", str(value).strip().lower())
    if not shape or int(shape[1]) > MAX_GPUS:
        raise InputError(
            f"{value!r} is not a number of GPUs up to {MAX_GPUS}.\n"
            "Write it as 4, with the memory of each as 4x24G, or with their model as 4x24G:V100."
        )
    return int(shape[1]), parse_size(shape[2]) if shape[2] else None


def parse_rate(value: object) -> float:
    """Return the bits a second in text such as 100Mbps or 1 Gbit/s. These units are decimal."""
    rate = re.fullmatch(
        rf"({_NUMBER}) ?([kmgt]?)(?:bps|bit/s|bits/s|b/s|bit)", str(value).strip().lower()
    )
    in_bytes = re.search(r"[kKMGT]B(ps|/s)", str(value))
    if not rate or in_bytes or float(rate[1]) == 0:
        raise InputError(
            f"{value!r} is not a rate in bits.\nWrite it as 500kbps, 100Mbps or 1Gbps."
        )
    return float(rate[1]) * 1000.0 ** " kmgt".index(rate[2] or " ")


def format_duration(seconds: float) -> str:
    """Return a duration in at most two units, such as 250ms, 1.5s, 2m05s, 1h30m or 2d04h."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s".replace(".0s", "s")
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h".removesuffix("00h")
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def format_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    number = f"{count / 1024**power:.1f}".removesuffix(".0")
    return f"{number} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 job" or "1,200 jobs"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
