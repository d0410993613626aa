"""Ways to damage bytes, and the values in a msgpack document."""

import msgpack

WORDS = [
    *(bytes([sign]) for sign in b"\0\n\r\t \"',-.:;|%+_/\\e019\xff\x80\xc1"),
    *(b"9" * count for count in (5, 15, 16, 20, 310, 400, 5000)),
    *b"nan inf -inf 1e308 1e999 1e-999 -1 0 0x10 1_0 None Unknown 0001-01-01 9999-12-31".split(),
    *b"+99:99 -23:59 GMT+99 UTC Z T 24:00 pm 1-00:00:00 ms h d GiB gres/gpu=".split(),
    *(text.encode() for text in "\ufeff\u00b2\u0663\uff11\u212a\u0130\u00df\u2212\xa0\x85\u5e74"),
    *(bytes([kind]) + b"\xff" * 4 for kind in b"\xc6\xc9\xdb\xdd\xdf"),  # Vast msgpack lengths.
    b"\xdd\x00\x01\x00\x00",
    b"\xd6\xff\0\0\0\0",
]
VALUES = [
    *(None, True, 0, 1, -1, 2**62, 2**64 - 1, -(2**63), 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", b"", b"\xff", [], [[]], [1, 2], ["x"], {}, {"x": 1}, {b"x": {}}),
    *(msgpack.ExtType(1, b"x"), msgpack.Timestamp(2**40)),
]
MAX_BYTES = 2**18


def damaged(dice, data):
    for _ in range(dice.choice([1, 1, 1, 2, 3, 8])):
        at = dice.randint(0, len(data))
        end = at + dice.choice([0, 0, 1, 1, 2, 4, 20])
        source = dice.randint(0, len(data))
        (piece,) = dice.choices(
            [b"", dice.randbytes(1), dice.choice(WORDS), data[source : source + 12], data[at:end]],
            [2, 3, 6, 2, 1],
        )
        times = dice.choice([3, 100, 30_000]) if dice.random() < 0.03 else 1
        data = data[:at] + (piece * min(times, MAX_BYTES // (len(piece) or 1))) + data[end:]
    return data[: dice.randint(0, len(data)) if dice.random() < 0.03 else MAX_BYTES]


def reshaped(dice, value):
    """With one value somewhere inside it replaced or left out."""
    if not (isinstance(value, dict | list) and value) or dice.random() < 0.1:
        return dice.choice(VALUES)
    value = value.copy()
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.05:
        del value[key]
    else:
        value[key] = reshaped(dice, value[key])
    return value
