"""Grants a folder less the paths that must stay closed, although Landlock cannot subtract.

A **barrier** is such a path. A folder with no barrier beneath it is granted whole. Any other is
replaced by its entries, and so on down to the barrier, which is left out. The folders on the way
down get no right of their own, so a job can neither make a file in them nor rename them.

Every path here is absolute and has no link in it.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

MOST_ENTRIES = 2000  # Of one folder. Each costs a confined job's start a few system calls.


def is_within(path: str, folder: str) -> bool:
    """Return whether the path is the folder or is beneath it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)


def real_paths(paths: Iterable[str | bytes]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(os.fsdecode(path)) for path in paths))


def as_barriers(paths: Iterable[str | bytes]) -> list[str]:
    """Return the paths, with each link that leads to one: a job must not redirect such a link."""
    found = []
    for path in map(os.fsdecode, paths):
        found.append(os.path.realpath(path))
        while (folder := os.path.dirname(path)) != path:
            if os.path.islink(path):
                found.append(os.path.join(os.path.realpath(folder), os.path.basename(path)))
            path = folder
    return list(dict.fromkeys(found))


def entries_of(folder: str) -> list[str]:
    """Return the paths in a folder, without its links, which lead where they lead anyway."""
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry.path for entry in islice(entries, MOST_ENTRIES) if not entry.is_symlink()]
    return []


def around(
    path: str, barriers: Collection[str], admits: Callable[[str], bool] | None = None
) -> Iterator[str]:
    """Yield the paths that cover `path` less the barriers beneath it.

    Where a folder has to be replaced by its entries, `admits` chooses among them.
    """
    beneath = [barrier for barrier in barriers if is_within(barrier, path)]
    if not beneath:
        yield path
    elif path not in beneath:
        prefix = path.rstrip("/") + "/"
        on_the_way = {prefix + each.removeprefix(prefix).partition("/")[0] for each in beneath}
        for entry in entries_of(path):
            if entry not in on_the_way and (admits is None or admits(entry)):
                yield entry
        for entry in sorted(on_the_way):
            yield from around(entry, beneath, admits)
