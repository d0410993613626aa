"""The programs that build and finish environments, read as this package's `__init__` reads its."""

from pathlib import Path

ADD_PROJECTS = Path(__file__).with_name("add_projects.py").read_text()
BUILT_FILES = Path(__file__).with_name("built_files.py").read_text()
COMPILE_BYTECODE = Path(__file__).with_name("compile_bytecode.py").read_text()
WITHOUT_PROJECTS = Path(__file__).with_name("without_projects.py").read_text()
