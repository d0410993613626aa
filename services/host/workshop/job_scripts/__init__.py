"""Programs that a host has a job's own Python run. They use the standard library of 3.9 alone.

They are read when this module is imported, because a runner that has become another account may
no longer be able to read gpubus's files.
"""

from pathlib import Path

COPY_ENVIRONMENT = Path(__file__).with_name("copy_environment.py").read_text()
LIGHTNING_HOOK = Path(__file__).with_name("lightning_hook.py").read_text()
ADD_PROJECTS = Path(__file__).with_name("add_projects.py").read_text()
BUILT_FILES = Path(__file__).with_name("built_files.py").read_text()
COMPILE_BYTECODE = Path(__file__).with_name("compile_bytecode.py").read_text()
WITHOUT_PROJECTS = Path(__file__).with_name("without_projects.py").read_text()
PULL_IMAGE = Path(__file__).with_name("pull_image.py").read_text()
