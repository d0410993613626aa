"""Finds what an install writes among its sources: `python -c THIS INSTALL TOP WHEN FOLDER...`.

WHEN is "before" or "after" the install. TOP is the top of the job's snapshot, or empty in place.
The folder INSTALL gets the list in `built.json`. For a snapshot it also gets the files, which later
jobs need. In place the files stay where they are, and other programs may be writing there too.
"""

import json
import os
import shutil
import sys


def times_of_files(folders: "list[str]", is_in_place: bool) -> "dict[str, int]":
    times = {}
    for top in folders:
        for folder, subfolders, files in os.walk(top):
            subfolders[:] = [x for x in subfolders if x != "__pycache__" and not x.startswith(".")]
            for name in files:
                if not is_in_place or name.endswith((".so", "version.py")):
                    path = os.path.join(folder, name)
                    times[path] = os.lstat(path).st_mtime_ns
    return times


def main(install: str, top: str, when: str, *folders: str) -> None:
    times = times_of_files(list(folders), is_in_place=not top)
    record = os.path.join(install, "built.json")
    if when == "before":
        os.makedirs(os.path.join(install, "prefix"))
        with open(record, "w") as file:
            json.dump(times, file)
        return
    with open(record) as file:
        before = json.load(file)
    written = [path for path in times if times[path] != before.get(path)]
    for path in written if top else ():
        kept = os.path.join(install, "built", os.path.relpath(path, top))
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        shutil.copy2(path, kept, follow_symlinks=False)
    with open(os.path.join(install, "top"), "wb") as file_of_top:
        file_of_top.write(os.fsencode(top))
    with open(record, "w") as file:
        json.dump({"files": [{"path": path, "mtime_ns": times[path]} for path in written]}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
