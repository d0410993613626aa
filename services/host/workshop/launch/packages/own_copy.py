"""Decides which jobs get a copy of their environment, in which they may install packages."""

import os
import re

from gpubus.messages.specs import JobSpec
from gpubus.model.job_scripts import SHELL
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.files.layout import jobs_part_of
from gpubus.services.host.workshop.launch.script_texts import script_text

_RUNS_ANYTHING = re.compile(rb"(ba|da|z|k|c|tc|fi)?sh|make|just|jupyter.*|ipython.*|.*\.(ba)?sh")
_NAMES_AN_INSTALLER = re.compile(rb"\b(pip[0-9.]*|uv|poetry|pdm|setup\.py|spacy)\b")


def may_install(spec: JobSpec, launch: LaunchSpec) -> bool:
    """Return whether the job might change its environment. It reads files, so it may block."""
    is_shell_of_0_3 = SHELL.encode() in launch.env
    if spec.setup or spec.interactive or is_shell_of_0_3:
        return True
    if any(_RUNS_ANYTHING.fullmatch(os.path.basename(word)) for word in launch.argv[:4]):
        return True
    scripts = [launch.argv[0], *(word for word in launch.argv[1:] if word.endswith(b".py"))]
    texts = [script_text(os.path.join(launch.cwd, script)) for script in scripts]
    return any(_NAMES_AN_INSTALLER.search(text) for text in (*launch.argv, *texts))


def own_environment_in(lease_folder: str) -> str:
    """Return where the lease's job has an environment of its own, if any. It goes with the job."""
    return f"{jobs_part_of(lease_folder)}/venv"
