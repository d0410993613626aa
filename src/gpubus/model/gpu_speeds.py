"""How fast a model of GPU is expected to be before any job has run on it. A V100's speed is 1.

A training spends its time on float32 arithmetic, on float16 matrix products and on moving memory.
A GPU's speed is the geometric mean of its rates at those three, each as a multiple of a V100's.
The rates may come from the table below, from NVML or from `doctor --deep`. All three use this one
formula, so that a cluster can mix them.
"""

import re
from statistics import geometric_mean
from typing import NamedTuple

Capability = tuple[int, int]  # CUDA's compute capability, which names an architecture.

# How many times as fast as float32 an architecture multiplies float16 matrices. One that is not
# listed is taken to be like the one before it.
_FLOAT16_GAINS: dict[Capability, int] = {
    (0, 0): 1,
    (6, 0): 2,
    (6, 1): 1,
    (7, 0): 8,
    (8, 0): 16,
    (8, 6): 4,
    (9, 0): 16,
    (10, 0): 32,
    (12, 0): 4,
}
_FIRST_WITH_GEFORCE_TENSOR_CORES = (7, 5)


class Rates(NamedTuple):
    """The most that a GPU can do in a second."""

    float32_flops: float
    float16_flops: float
    memory_bytes: float

    def speed(self) -> float:
        return geometric_mean(own / v100s for own, v100s in zip(self, _V100.rates(), strict=True))


class Specification(NamedTuple):
    """The figures that NVIDIA publishes for a model."""

    capability: Capability
    cores: float
    boost_mhz: float
    memory_gb_per_s: float
    # GeForce's tensor cores go at half speed when they add up in float32, as trainings have them.
    is_geforce: bool = False

    def rates(self) -> Rates:
        float32_flops = 2 * self.cores * self.boost_mhz * 1e6  # A core multiplies and adds at once.
        gain = _FLOAT16_GAINS[max(each for each in _FLOAT16_GAINS if each <= self.capability)]
        if self.is_geforce and self.capability >= _FIRST_WITH_GEFORCE_TENSOR_CORES:
            gain //= 2
        return Rates(
            float32_flops=float32_flops,
            float16_flops=gain * float32_flops,
            memory_bytes=self.memory_gb_per_s * 1e9,
        )


def _geforce(capability: Capability, cores: int, boost_mhz: int, gb_per_s: int) -> Specification:
    return Specification(capability, cores, boost_mhz, gb_per_s, is_geforce=True)


_V100 = Specification((7, 0), 5120, 1530, 900)
# A name gets the entry with the most words, of those whose words it has all of. In a tie, the later
# entry wins. The columns are the fields of Specification.
_SPECIFICATIONS = {
    # For data centres. A K80 or an M60 is two GPUs, and these are the figures of one.
    # The A10G and the L40 have the slower tensor cores of a GeForce.
    "K40": Specification((3, 5), 2880, 875, 288),
    "K80": Specification((3, 7), 2496, 875, 240),
    "M40": Specification((5, 2), 3072, 1114, 288),
    "M60": Specification((5, 2), 2048, 1178, 160),
    "P4": Specification((6, 1), 2560, 1063, 192),
    "P40": Specification((6, 1), 3840, 1531, 346),
    "P100": Specification((6, 0), 3584, 1480, 732),
    "P100 PCIE": Specification((6, 0), 3584, 1329, 732),
    "V100": _V100,
    "V100 PCIE": Specification((7, 0), 5120, 1380, 900),
    "V100S": Specification((7, 0), 5120, 1597, 1134),
    "T4": Specification((7, 5), 2560, 1590, 320),
    "A2": Specification((8, 6), 1280, 1770, 200),
    "A10": Specification((8, 6), 9216, 1695, 600),
    "A10G": _geforce((8, 6), 10240, 1710, 600),
    "A16": Specification((8, 6), 1280, 1755, 200),
    "A30": Specification((8, 0), 3584, 1440, 933),
    "A40": Specification((8, 6), 10752, 1740, 696),
    "A100": Specification((8, 0), 6912, 1410, 1555),
    "A100 80GB": Specification((8, 0), 6912, 1410, 2039),
    "A100 80GB PCIE": Specification((8, 0), 6912, 1410, 1935),
    "A800": Specification((8, 0), 6912, 1410, 2039),
    "L4": Specification((8, 9), 7424, 2040, 300),
    "L40": _geforce((8, 9), 18176, 2490, 864),
    "L40S": Specification((8, 9), 18176, 2520, 864),
    "H100": Specification((9, 0), 16896, 1980, 3350),
    "H100 PCIE": Specification((9, 0), 14592, 1755, 2000),
    "H100 NVL": Specification((9, 0), 16896, 1785, 3900),
    "H800": Specification((9, 0), 16896, 1980, 3350),
    "H800 PCIE": Specification((9, 0), 14592, 1755, 2000),
    "H200": Specification((9, 0), 16896, 1980, 4800),
    "H200 NVL": Specification((9, 0), 16896, 1785, 4800),
    "GH200": Specification((9, 0), 16896, 1980, 4000),
    "B200": Specification((10, 0), 18944, 1965, 8000),
    "GB200": Specification((10, 0), 19456, 2062, 8000),
    # For workstations.
    "P400": Specification((6, 1), 256, 1252, 32),
    "P2000": Specification((6, 1), 1024, 1480, 140),
    "P4000": Specification((6, 1), 1792, 1480, 243),
    "P5000": Specification((6, 1), 2560, 1733, 288),
    "P6000": Specification((6, 1), 3840, 1645, 432),
    "GV100": Specification((7, 0), 5120, 1447, 870),
    "RTX 4000": Specification((7, 5), 2304, 1545, 416),
    "RTX 5000": Specification((7, 5), 3072, 1815, 448),
    "RTX 6000": Specification((7, 5), 4608, 1770, 672),
    "RTX 8000": Specification((7, 5), 4608, 1770, 672),
    "A2000": Specification((8, 6), 3328, 1200, 288),
    "A4000": Specification((8, 6), 6144, 1560, 448),
    "A4500": Specification((8, 6), 7168, 1650, 640),
    "A5000": Specification((8, 6), 8192, 1695, 768),
    "A5500": Specification((8, 6), 10240, 1665, 768),
    "A6000": Specification((8, 6), 10752, 1800, 768),
    "2000 ADA": Specification((8, 9), 2816, 2130, 224),
    "4000 ADA": Specification((8, 9), 6144, 2175, 360),
    "4500 ADA": Specification((8, 9), 7680, 2580, 432),
    "5000 ADA": Specification((8, 9), 12800, 2550, 576),
    "6000 ADA": Specification((8, 9), 18176, 2505, 960),
    "PRO 4000": Specification((12, 0), 8960, 2055, 672),
    "PRO 5000": Specification((12, 0), 14080, 2377, 1344),
    "PRO 6000": Specification((12, 0), 24064, 2617, 1792),
    "GB10": Specification((12, 1), 6144, 2418, 273),
    # Titans and GeForces.
    "GTX TITAN X": Specification((5, 2), 3072, 1075, 337),
    "TITAN X": Specification((6, 1), 3584, 1531, 480),
    "TITAN XP": Specification((6, 1), 3840, 1582, 548),
    "TITAN V": Specification((7, 0), 5120, 1455, 653),
    "TITAN RTX": Specification((7, 5), 4608, 1770, 672),
    "1060": _geforce((6, 1), 1280, 1708, 192),
    "1070": _geforce((6, 1), 1920, 1683, 256),
    "1080": _geforce((6, 1), 2560, 1733, 320),
    "1080 TI": _geforce((6, 1), 3584, 1582, 484),
    "2060": _geforce((7, 5), 1920, 1680, 336),
    "2070": _geforce((7, 5), 2304, 1620, 448),
    "2080": _geforce((7, 5), 2944, 1710, 448),
    "2080 TI": _geforce((7, 5), 4352, 1545, 616),
    "3060": _geforce((8, 6), 3584, 1777, 360),
    "3060 TI": _geforce((8, 6), 4864, 1665, 448),
    "3070": _geforce((8, 6), 5888, 1725, 448),
    "3070 TI": _geforce((8, 6), 6144, 1770, 608),
    "3080": _geforce((8, 6), 8704, 1710, 760),
    "3080 TI": _geforce((8, 6), 10240, 1665, 912),
    "3090": _geforce((8, 6), 10496, 1695, 936),
    "3090 TI": _geforce((8, 6), 10752, 1860, 1008),
    "4060": _geforce((8, 9), 3072, 2460, 272),
    "4060 TI": _geforce((8, 9), 4352, 2535, 288),
    "4070": _geforce((8, 9), 5888, 2475, 504),
    "4070 SUPER": _geforce((8, 9), 7168, 2475, 504),
    "4070 TI": _geforce((8, 9), 7680, 2610, 504),
    "4070 TI SUPER": _geforce((8, 9), 8448, 2610, 672),
    "4080": _geforce((8, 9), 9728, 2505, 717),
    "4090": _geforce((8, 9), 16384, 2520, 1008),
    "5060": _geforce((12, 0), 3840, 2497, 448),
    "5060 TI": _geforce((12, 0), 4608, 2572, 448),
    "5070": _geforce((12, 0), 6144, 2512, 672),
    "5070 TI": _geforce((12, 0), 8960, 2452, 896),
    "5080": _geforce((12, 0), 10752, 2617, 960),
    "5090": _geforce((12, 0), 21760, 2407, 1792),
}

# The words of a name, however it is spaced: RTX3090Ti has three, and A100-SXM4-80GB has three too.
_WORD = re.compile(
    r"RTX|GTX|TITAN|TESLA|PCIE|[0-9]{4}(?=TI|SUPER|ADA)|V100(?=M[0-9])|K40(?=[MC])|[^\W_]+"
)
_SIZE_IN_G = re.compile(r"(?<=[-_ ][0-9]{2})G\b")  # As in A100-80G, but not in A10G.
# A MIG slice's profile, such as 3g.40gb, or 1c.3g.40gb for a third of that slice's cores.
_MIG_PROFILE = re.compile(r"\b(?:([1-7])c\.)?([1-7])g\.[0-9]+gb", re.IGNORECASE)
_CUT_IN_QUARTERS = ("A30", "PRO 6000")  # The other models have seven parts of cores.
_MEMORY_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4}  # What goes with so many of those seven parts.


def speed_by_name(model: str) -> float | None:
    """Return the speed of a well-known model, such as "Tesla V100-SXM2-16GB", or else None."""
    words = set(_words_of(_MIG_PROFILE.sub("", model)))
    entries = [entry for entry in _SPECIFICATIONS if words.issuperset(entry.split())]
    if not entries or "LAPTOP" in words:  # A laptop's GPU has little but the number in common.
        return None
    entry = max(reversed(entries), key=lambda each: len(each.split()))
    specification = _SPECIFICATIONS[entry]
    if profile := _MIG_PROFILE.search(model):
        specification = _slice_of(specification, profile, in_quarters=entry in _CUT_IN_QUARTERS)
    return specification.rates().speed()


def names_model(typed: str, model: str) -> bool:
    """Return whether the model's name has all the words that were typed, in any case.

    So "A10" does not name an A100. A MIG slice is named only together with its profile.
    """
    words = set(_words_of(typed))
    if _MIG_PROFILE.search(model) and not _MIG_PROFILE.search(typed):
        return False
    return bool(words) and words.issubset(_words_of(model))


def _words_of(name: str) -> list[str]:
    return _WORD.findall(_SIZE_IN_G.sub("GB", name.upper()))


def _slice_of(whole: Specification, profile: re.Match[str], *, in_quarters: bool) -> Specification:
    parts = int(profile[2])
    parts_of_cores = int(profile[1] or parts)
    if in_quarters:
        core_share = parts_of_cores / 4
        memory_share = parts / 4
    else:
        core_share = parts_of_cores / 7
        memory_share = _MEMORY_EIGHTHS.get(parts, 8) / 8
    return whole._replace(
        cores=whole.cores * core_share, memory_gb_per_s=whole.memory_gb_per_s * memory_share
    )
