"""Copies requirements, less the lines that name some folders: `python -c THIS FOLDER...`."""

import os
import sys
from urllib.parse import unquote


def names_one_of(line: str, folders: "set[str]") -> bool:
    _, is_local, location = line.strip().partition("file://")
    return bool(is_local) and os.path.realpath(unquote(location.split(" ;")[0])) in folders


if __name__ == "__main__":
    projects = set(map(os.path.realpath, sys.argv[1:]))
    sys.stdout.writelines(line for line in sys.stdin if not names_one_of(line, projects))
