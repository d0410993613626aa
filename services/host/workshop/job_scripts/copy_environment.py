"""Makes a job's own copy of a shared virtual environment: `python -c THIS SHARED COPY`.

The job may change the copy in any way. Python sources and scripts are really copied, because
people patch them. Everything else, which is nearly all of the bytes, is a hard link to a
write-protected file: an installer removes such a file or replaces it, and never writes into it.
"""

import errno
import os
import shutil
import stat
import sys

EDITED_IN_PLACE = (".py", ".pth", ".cfg", ".conf", ".json", ".toml", ".yaml", ".yml")


def copy_environment(shared: str, copy: str) -> None:
    for folder, subfolders, files in os.walk(shared):
        new_folder = copy + folder[len(shared) :]
        os.makedirs(new_folder, exist_ok=True)
        has_scripts = folder == os.path.join(shared, "bin")
        for name in (*subfolders, *files):
            source, target = os.path.join(folder, name), os.path.join(new_folder, name)
            if os.path.islink(source):
                os.symlink(os.readlink(source), target)
            elif os.path.isdir(source) or ".pyc." in name:  # The latter is still being written.
                continue
            elif has_scripts and is_text(source):
                copy_writable(source, target)
                replace_in(target, shared, copy)
            elif name.endswith(EDITED_IN_PLACE):
                copy_writable(source, target)
            else:
                link_or_copy(source, target)


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # The first Landlock forbids any link between folders.
            raise
        shutil.copy2(source, target)


def is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(1024)


def copy_writable(source: str, target: str) -> None:
    """Copy the file with its time, by which Python knows that its bytecode is still good."""
    status = os.stat(source)
    shutil.copyfile(source, target)
    os.chmod(target, status.st_mode | stat.S_IWUSR)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace_in(script: str, shared: str, copy: str) -> None:
    """Make a script, such as `pip` or `activate`, use the copy."""
    with open(script, "rb") as file:
        text = file.read()
    with open(script, "wb") as file:
        file.write(text.replace(os.fsencode(shared), os.fsencode(copy)))


if __name__ == "__main__":
    try:
        copy_environment(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"gpubus: cannot copy the job's environment: {error}")
