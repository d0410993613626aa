"""The programs that `make tools` installs from conda-forge: Apptainer and pixi."""

from support.cluster import ROOT

# Apptainer has its own place built in, so a test's machine must show the folder at its real path.
TOOLS = (ROOT / ".tools").resolve()
TOOLS_BIN = TOOLS / "bin"
