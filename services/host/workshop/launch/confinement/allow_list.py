"""Works out which paths a confined job may reach, other than the folders that gpubus makes for it.

Three parties add to the list, and each is trusted differently.

* The machine's own parts and gpubus's code are readable, and its common folders are writable.
* The admin's choices, which are the shared paths and the host's settings, are taken as they are.
* The job's owner chooses a working folder, `--needs`, and search paths such as PATH. Any user can
  name any folder, so such a choice gives no more than the account's owner would want to give:
  nothing private to read, and none of the account's own files to write. A path that the command
  merely mentions gives less still: only a Python environment, or data that is open to all.

Whoever grants a folder, the hidden paths and the account's home are left out of it, and so is
gpubus's code if the grant is to write. The methods block on the disk.
"""

import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from gpubus.model.job_variables import CODE_PATHS, Environment
from gpubus.services.host.workshop.facts import ConfinementPolicy
from gpubus.services.host.workshop.launch.confinement import system_paths
from gpubus.services.host.workshop.launch.confinement.barriers import (
    around,
    as_barriers,
    entries_of,
    is_within,
    is_within_any,
    real_paths,
)

MOST_SEARCH_FOLDERS = 200  # Of PATH and its like.
MOST_SEARCHED = 2000
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


class Choices(NamedTuple):
    """The paths that one job brings with it."""

    cwd: bytes | None  # None for a snapshot job, whose folder gpubus makes.
    program: bytes
    env: Environment
    needs: tuple[bytes, ...] = ()
    shared_paths: tuple[bytes, ...] = ()
    mentioned: tuple[str, ...] = ()  # See named_paths.py.


class AllowList:
    """The paths that this account's confined jobs may reach. `hidden` adds to the policy's."""

    def __init__(self, policy: ConfinementPolicy, hidden: Iterable[str]) -> None:
        self._policy = policy
        self._uid = os.getuid()
        homes = _account_homes()
        self._homes = real_paths(homes)
        self._common = real_paths(system_paths.COMMON_FOLDERS)
        self._hidden = as_barriers([*policy.hidden, *hidden, *(f"{home}/.ssh" for home in homes)])
        self._closed = [*self._hidden, *as_barriers(homes)]
        # A search path of the host's may name a whole home or /tmp, which is no folder of code.
        too_wide = [*self._homes, *self._common]
        code = [
            path
            for path in policy.code
            if not any(is_within(each, os.fsdecode(os.path.realpath(path))) for each in too_wide)
        ]
        self._code = real_paths(code)
        start_up = [f"{home}/{name}" for home in homes for name in system_paths.START_UP_FILES]
        self._unwritable = [*self._closed, *as_barriers([*code, *start_up])]
        tools = [f"{home}/{tool}" for home in self._homes for tool in system_paths.TOOLS_IN_A_HOME]
        self._system = real_paths([*system_paths.READABLE, *tools])
        self._usable = real_paths(system_paths.USABLE)
        self._sockets = real_paths(system_paths.SOCKETS)

    def paths_for(self, choices: Choices) -> dict[str, list[str]]:
        """Return the paths by their access, as `landlock.Rules` has them."""
        system = list(filter(os.path.exists, self._system))
        read = list(self._granted(system, self._closed))
        for folder in self._code:  # It may lie inside a hidden folder, and is needed all the same.
            if not is_within_any(folder, read):
                read += around(folder, self._closed)
        read += self._granted(real_paths(self._policy.readable), self._closed)

        write = list(self._granted(self._common, self._unwritable, only_common=True))
        admins = real_paths([*self._policy.writable, *choices.shared_paths])
        read += self._granted(admins, self._closed)
        write += self._granted(admins, self._unwritable)

        cwd = None if choices.cwd is None else os.path.realpath(os.fsdecode(choices.cwd))
        listed = list(system_paths.LISTABLE)
        for folder in self._chosen_folders(choices, cwd):
            if is_within_any(folder, chain(read, write)) or self._is_in_a_closed_home(folder, cwd):
                continue
            if self._may_read(folder):
                read += self._readable_part(folder)
                # Python imports nothing from a folder that it cannot list. But the right to list
                # goes all the way down, to the names of other users' files.
                if folder == cwd or not self._holds_a_hidden_path(folder):
                    listed.append(folder)
        if cwd is not None and self._may_write_in(cwd):
            write += around(cwd, self._unwritable)

        sockets = [path for path in real_paths(self._policy.writable) if _is_a_socket(path)]
        return {
            "list": listed,
            "read": list(dict.fromkeys(read)),
            "use": [*self._usable, *system_paths.nvidia_devices()],
            "write": list(dict.fromkeys(write)),
            "connect": [*self._sockets, *sockets],
        }

    def opens_to_all(self, path: str, shared_paths: tuple[bytes, ...]) -> bool:
        """Return whether every confined job may read a file at this path, whatever its mode."""
        paths = self.paths_for(Choices(cwd=None, program=b"", env={}, shared_paths=shared_paths))
        path = os.path.realpath(path)
        if is_within_any(path, [*paths["read"], *paths["write"]]):
            return True
        # Such a folder may have been replaced by its entries, of which the file is not one yet.
        admins = real_paths([*self._policy.readable, *self._policy.writable, *shared_paths])
        is_granted = is_within_any(path, admins) and not is_within_any(path, self._closed)
        is_in_a_granted_home = os.path.dirname(path) in set(admins) & set(self._homes)
        return is_granted or (is_in_a_granted_home and _is_plain_part_of_a_home(path))

    def _granted(
        self, paths: Iterable[str], barriers: list[str], *, only_common: bool = False
    ) -> Iterator[str]:
        """Yield what is granted of paths that the machine or the admin names."""
        for path in paths:
            if is_within_any(path, self._hidden):
                continue
            if path in self._homes and not only_common:
                for entry in filter(_is_plain_part_of_a_home, entries_of(path)):
                    yield from around(entry, barriers)
            else:
                yield from around(path, barriers, self._is_common if only_common else None)

    def _is_common(self, entry: str) -> bool:
        """Return whether an entry of /tmp is one that any other account could use too."""
        status = _status_of(entry)
        if status is None or not os.access(entry, os.R_OK):
            return False
        return status.st_uid != self._uid or bool(status.st_mode & stat.S_IWOTH)

    def _chosen_folders(self, choices: Choices, cwd: str | None) -> Iterator[str]:
        """Yield the folders that the job's owner has named as the places of its code and data."""
        if cwd is not None:
            yield from self._repository_of(cwd)
            yield cwd
        yield from real_paths(choices.needs)
        searched = [os.path.dirname(choices.program)]
        for name in CODE_PATHS:
            searched += choices.env.get(name, b"").split(b":")
        absolute = dict.fromkeys(filter(os.path.isabs, searched))
        for folder in real_paths(filter(os.path.exists, islice(absolute, MOST_SEARCH_FOLDERS))):
            yield from _installations_behind(folder)
            yield folder
        for path in choices.mentioned:
            yield from _installations_behind(os.path.realpath(os.path.dirname(path)))
        yield from (
            path for path in real_paths(choices.mentioned) if self._is_public_data(path, cwd)
        )

    def _is_public_data(self, path: str, cwd: str | None) -> bool:
        """Return whether all may read the path, and it is neither the account's nor in a home.

        The home of a person who submits a job from it does not count.
        """
        status = _status_of(path)
        if status is None or status.st_uid == self._uid or not status.st_mode & stat.S_IROTH:
            return False
        if any(is_within(home, path) for home in self._homes):
            return False
        owners_homes = real_paths(_homes_of(status.st_uid))
        if cwd is not None and is_within_any(cwd, owners_homes):
            owners_homes = []
        return not is_within_any(path, [*self._homes, *owners_homes])

    def _is_in_a_closed_home(self, path: str, cwd: str | None) -> bool:
        """Return whether the path is in the account's home, and Unix keeps other people out.

        A job that runs in place in that home was submitted by someone who can enter it. A Python
        environment is lent to all, as the host's own is.
        """
        for home in self._homes:
            is_guest = cwd is None or not is_within(cwd, home)
            if is_guest and is_within(path, home) and self._is_private(home):
                return not _is_an_environment(path)
        return False

    def _holds_a_hidden_path(self, folder: str) -> bool:
        return any(is_within(path, folder) and os.path.exists(path) for path in self._hidden)

    def _repository_of(self, cwd: str) -> Iterator[str]:
        for folder in _upwards_from(cwd):
            if folder in self._homes or folder in self._common:
                return
            if os.path.exists(f"{folder}/.git"):
                yield folder
                return

    def _may_read(self, path: str) -> bool:
        """Return whether a user may have this path read, just by naming it."""
        if path == "/" or is_within_any(path, self._hidden):
            return False
        if is_within_any(path, ("/dev", "/proc", "/run")) and not self._is_in_common_folder(path):
            return False
        for folder in _upwards_from(path):
            if folder in self._homes or self._is_in_common_folder(folder):
                break
            is_a_setting = os.path.dirname(folder) in self._homes and _is_dotted(folder)
            if self._is_private(folder) or (is_a_setting and not _is_an_environment(path)):
                return False
        return True

    def _readable_part(self, path: str) -> Iterator[str]:
        """Yield what a user who names this path may read of it."""
        parts = [path]
        if path in self._homes:
            parts = list(filter(_is_plain_part_of_a_home, entries_of(path)))
        barriers = [*self._closed, *self._private_paths_in(path, parts)]
        for part in parts:
            yield from around(part, barriers)

    def _private_paths_in(self, path: str, parts: list[str]) -> list[str]:
        """Return the account's private files and folders among the first that are in `parts`.

        The search goes level by level, and stops after `MOST_SEARCHED` paths.
        """
        has_none = self._policy.is_shared_account or _is_an_environment(path)
        if has_none or self._is_in_common_folder(path) or self._belongs_to_a_person(path):
            return []
        private = []
        found = list(parts)  # This grows as folders are listed.
        for each in islice(found, MOST_SEARCHED):
            if each in self._closed:
                continue
            if self._is_private(each):
                private.append(each)
            elif len(found) < MOST_SEARCHED and not _is_an_environment(each):
                found += entries_of(each)
        return private

    def _may_write_in(self, cwd: str) -> bool:
        """Return whether a user may have this folder written, just by submitting a job in it."""
        if not self._may_read(cwd) or is_within_any(cwd, self._unwritable):
            return False
        if self._policy.is_shared_account or self._is_in_common_folder(cwd):
            return True
        status = _status_of(cwd)
        is_open_to_all = status is not None and stat.S_IMODE(status.st_mode) & 0o1777 == 0o777
        # Landlock lets a job change a folder's mode, so the mode proves nothing in the home.
        return (
            is_open_to_all and not is_within_any(cwd, self._homes)
        ) or self._belongs_to_a_person(cwd)

    def _is_in_common_folder(self, path: str) -> bool:
        return is_within_any(path, self._common) and not is_within_any(path, self._homes)

    def _is_private(self, path: str) -> bool:
        """Return whether the path is the account's own, and closed to other accounts."""
        status = _status_of(path)
        if status is None or self._policy.is_shared_account:
            return False
        return status.st_uid == self._uid and not status.st_mode & stat.S_IROTH

    def _belongs_to_a_person(self, path: str) -> bool:
        """Return whether the path is neither the account's nor root's.

        What an earlier job made in a person's folder belongs to the account, but counts as theirs.
        """
        if is_within_any(path, self._homes):
            return False
        for folder in _upwards_from(path):
            if (status := _status_of(folder)) and status.st_uid != self._uid:
                return status.st_uid != 0
        return False


def _account_homes() -> list[str]:
    homes = [os.path.expanduser("~"), *_homes_of(os.getuid())]
    # An account with no home of its own may be given one of these.
    return [home for home in homes if os.path.isabs(home) and home not in ("/", "/tmp")]


def _homes_of(uid: int) -> list[str]:
    """Return the home that the system has on record for the account, if it has one."""
    with suppress(KeyError):
        return [pwd.getpwuid(uid).pw_dir]
    return []


def _upwards_from(path: str) -> Iterator[str]:
    """Yield the path and each folder above it, except for `/`."""
    while path != "/":
        yield path
        path = os.path.dirname(path)


def _status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def _is_a_socket(path: str) -> bool:
    status = _status_of(path)
    return status is not None and stat.S_ISSOCK(status.st_mode)


def _is_dotted(path: str) -> bool:
    return os.path.basename(path).startswith(".")


def _is_plain_part_of_a_home(entry: str) -> bool:
    """Return whether nothing in this entry of a home is run when the account logs in."""
    return not _is_dotted(entry) and os.path.basename(entry) != "bin"


def _is_an_environment(folder: str) -> bool:
    """Return whether the folder is a virtual environment, a conda environment or a Python."""
    if os.path.basename(folder) == ".local":  # It may have a Python, but has keyrings too.
        return False
    signs = (*_SIGNS_OF_AN_ENVIRONMENT, "bin/python3-config")
    return os.path.isdir(folder) and any(os.access(f"{folder}/{sign}", os.F_OK) for sign in signs)


def _installations_behind(folder: str) -> Iterator[str]:
    """Yield the environment whose `bin` this folder is, and the Python that it was made from."""
    python = f"{folder}/python3"
    real_folder = os.path.dirname(os.path.realpath(python)) if os.path.islink(python) else folder
    for programs in dict.fromkeys((folder, real_folder)):
        if _is_an_environment(top := os.path.dirname(programs)):
            yield top
