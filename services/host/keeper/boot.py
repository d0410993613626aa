"""Starts a keeper or a warm template: `python boot.py (keeper | template) HOST_FOLDER`."""

import importlib
import importlib.util
import os
import sys

PACKAGE = "_gpubus_keeper"


def main() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # Loaded by path, under a name of its own, so that a job finds no trace of it on sys.path.
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    spec = importlib.util.spec_from_file_location(PACKAGE, os.path.join(here, "__init__.py"))
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    kind, host_folder = sys.argv[1:]
    # Python was started on pipes, so that a warm job's sys.stdout knows that it cannot seek.
    for fd, path in ((1, os.devnull), (2, os.path.join(host_folder, "keepers.log"))):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), fd)
    module = {"keeper": "cold", "template": "template"}[kind]
    importlib.import_module(f"{PACKAGE}.{module}").main(host_folder)


if __name__ == "__main__":
    main()
