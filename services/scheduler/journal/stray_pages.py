"""Reads the pages of a table that can no longer be reached, because a page above them is damaged.

SQLite keeps a table as a tree, whose leaves have the rows. One damaged page near the root would
cost every row below it. But a leaf is a whole tree by itself, so SQLite reads it once the schema
names it as the table's root. https://www.sqlite.org/fileformat.html describes the pages.
"""

import sqlite3
from collections.abc import Container, Iterator
from contextlib import closing, suppress
from pathlib import Path

_TABLE_LEAF = 0x0D
_FIRST_CELL_POINTER = slice(8, 10)


def rows_on_stray_pages(path: Path, table: str, known_ids: Container[int]) -> Iterator[sqlite3.Row]:
    """Yield the rows of each leaf whose first row id is not known. This changes the file.

    Nothing in a leaf says whose it is, so the caller must check that a row is one of this table.
    No other connection may have the file open.
    """
    with closing(_connect(path)) as db:  # Closing it brings the write-ahead log into the file.
        (page_bytes,) = db.execute("PRAGMA page_size").fetchone()
    with path.open("rb") as file:
        pages = enumerate(iter(lambda: file.read(page_bytes), b""), start=1)
        first_ids = {number: _first_row_id(page) for number, page in pages}
    for number, first_id in first_ids.items():
        if first_id is None or first_id in known_ids:
            continue
        with suppress(sqlite3.DatabaseError):
            with closing(_connect(path)) as db, db:
                db.execute("UPDATE sqlite_master SET rootpage = ? WHERE name = ?", (number, table))
            with closing(_connect(path)) as db:
                yield from db.execute(f"SELECT rowid AS row_id, * FROM {table} NOT INDEXED")


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path)
    db.row_factory = sqlite3.Row
    db.executescript("PRAGMA writable_schema = ON; PRAGMA synchronous = OFF")
    return db


def _first_row_id(page: bytes) -> int | None:
    """Return the id of a leaf's first row, or None if the page is no leaf with rows."""
    if page[0] != _TABLE_LEAF:
        return None
    numbers = _varints(page[int.from_bytes(page[_FIRST_CELL_POINTER]) :])
    next(numbers, None)  # The row's size comes first.
    return next(numbers, None)


def _varints(data: bytes) -> Iterator[int]:
    """Yield numbers that have seven bits in each byte, and the eighth set in all but their last."""
    number = 0
    for byte in data:
        number = number << 7 | byte & 0x7F
        if byte < 0x80:
            yield number
            number = 0
