"""Gives a job its own projects: `python -c THIS HOW SHARED OWN INSTALL TOP`.

INSTALL has the projects as some job installed them, and TOP is the top of this job's snapshot, or
empty in place. HOW says what OWN is to be:

    thin    a new virtual environment, which finds all other packages in SHARED
    copy    a copy of SHARED, which is there already
    user    a folder for PYTHONUSERBASE, since SHARED is not a virtual environment

Every job with a project waits for this script, so it imports as little as it can.
"""

import os
import stat
import sys

BUILT_LIST = b".gpubus-built"  # At a snapshot's top. It names the files that are not outputs.
PYTHON_NAME = os.fsencode("python{}.{}".format(*sys.version_info))
NAMES_PATHS = (b".pth", b"_finder.py", b"_loader.py", b"direct_url.json", b".egg-link")


def read(path: bytes) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write(path: bytes, data: bytes, mode: int = 0o644) -> None:
    """Put a new file at the path. One that is there may be a hard link, or in use."""
    draft = path + b".%d" % os.getpid()
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
    os.replace(draft, path)


def make_thin_environment(shared: bytes, own: bytes) -> None:
    packages = b"/lib/" + PYTHON_NAME + b"/site-packages"
    os.makedirs(own + packages)
    os.mkdir(own + b"/bin")
    write(own + b"/pyvenv.cfg", read(shared + b"/pyvenv.cfg"))
    line = f"import site; site.addsitedir({os.fsdecode(shared + packages)!a})\n"
    write(own + packages + b"/gpubus_shared.pth", line.encode())
    for entry in os.scandir(shared + b"/bin"):
        target = own + b"/bin/" + entry.name
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), target)
        elif entry.is_file() and entry.stat().st_size < 2**16 and b"\0" not in read(entry.path):
            write(target, read(entry.path).replace(shared, own), 0o755)
        else:
            os.symlink(entry.path, target)
    os.symlink(b"lib", own + b"/lib64")


def link_the_rest(shared: bytes, own: bytes) -> None:
    """Link to what programs look for under `sys.prefix`, such as Jupyter's share/ and etc/."""
    for entry in os.scandir(shared):
        target = own + b"/" + entry.name
        if entry.name in (b"bin", b"site-packages", b"lib64"):
            continue
        if not os.path.lexists(target):
            os.symlink(entry.path, target)
        elif entry.is_dir() and os.path.isdir(target):
            link_the_rest(entry.path, target)


def copy_files(source: bytes, target: bytes, changes: "dict[bytes, bytes]") -> "list[bytes]":
    """Copy a tree, with `changes` in the text files that name paths. Return the files' paths."""
    copied = []
    for folder, _, names in os.walk(source):
        new_folder = target + folder[len(source) :]
        os.makedirs(new_folder, exist_ok=True)
        for name in names:
            status = os.stat(folder + b"/" + name)
            data = read(folder + b"/" + name)
            may_name_paths = name.endswith(NAMES_PATHS) or folder.endswith((b"bin", b"-packages"))
            if may_name_paths and b"\0" not in data:
                for old, new in changes.items():
                    data = data.replace(old, new)
            path = new_folder + b"/" + name
            write(path, data, stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
            copied.append(path)
    return copied


def main(how: bytes, shared: bytes, own: bytes, install: bytes, top: bytes) -> None:
    changes = {} if how == b"user" else {shared + b"/bin/": own + b"/bin/"}
    if top:
        # Two snapshots' paths differ only in their last parts, which no format needs to quote.
        old_end, new_end = (b"/".join(x.split(b"/")[-2:]) for x in (read(install + b"/top"), top))
        changes[b"/" + old_end] = b"/" + new_end
    if how == b"thin":
        make_thin_environment(shared, own)
    copy_files(install + b"/prefix", own, changes)
    if how == b"thin":
        link_the_rest(shared, own)
    if top and (built := copy_files(install + b"/built", top, {})):
        write(top + b"/" + BUILT_LIST, b"\0".join(path[len(top) + 1 :] for path in built))


if __name__ == "__main__":
    try:
        main(*map(os.fsencode, sys.argv[1:]))
    except OSError as error:
        sys.exit(f"gpubus: cannot give the job its own project: {error}")
