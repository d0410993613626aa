"""Writes one byte string as the pieces that it has in common with another, and what lies between.

The work is done by the searches and comparisons of `bytes`, and so it takes a few steps of Python
for each difference, however long the strings are.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

# Either new bytes, or the start and the end of a run of the model's.
Piece = bytes | Sequence[int]

_SHORTEST_RUN_BYTES = 24
_MOST_SEARCHES = 400  # Whatever is left after so many is written out.


def pieces_of(data: bytes, model: bytes) -> list[Piece]:
    pieces: list[Piece] = []
    written = 0  # So much of `data` is in the pieces.
    position = 0  # Where in `data` the next search starts.
    model_end = 0  # Where the last run ended in the model.
    for _ in range(_MOST_SEARCHES):
        sample = data[position : position + _SHORTEST_RUN_BYTES]
        if len(sample) < _SHORTEST_RUN_BYTES:
            break
        start = model.find(sample, model_end)
        if start < 0:
            start = model.find(sample, 0, model_end + _SHORTEST_RUN_BYTES)
        if start < 0:
            position += max(position - written, 4)  # So a long difference takes few searches.
            continue
        length = _run_length(memoryview(data)[position:], model, start)
        model_end = start + length
        pieces += [data[written:position], (start, model_end)]
        written = position = position + length
    return [*pieces, data[written:]]


def joined(pieces: Iterable[Piece], model: bytes) -> bytes:
    return b"".join(
        piece if isinstance(piece, bytes) else model[piece[0] : piece[1]] for piece in pieces
    )


def _run_length(data: memoryview, model: bytes, start: int) -> int:
    """Return how many of the first bytes of `data` the model has at `start`."""
    lengths = range(1, len(data) + 1)
    return bisect_left(lengths, True, key=lambda length: not model.startswith(data[:length], start))
