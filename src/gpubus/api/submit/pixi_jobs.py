"""Checks at submit the environment that each job would have in a pixi workspace."""

import os
from collections.abc import Iterable

from gpubus.home.requirements.pixi_files import ENVIRONMENT_VARIABLE, Workspace
from gpubus.messages.specs import JobSpec
from gpubus.model.job_variables import Environment


def checked_choice(specs: Iterable[JobSpec], env: Environment) -> Environment:
    """Raise InputError if a job's environment cannot be built. The jobs share their workspace.

    Returns the variable by which `env` chooses an environment, if it does. That must go with the
    jobs to any machine, even if it comes from the submitter's shell, as in `pixi shell -e gpu`.
    """
    first, *others = specs
    assert first.requirements
    workspace = Workspace(os.fsdecode(first.requirements), os.fsdecode(first.starting_folder()))
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    commands = (list(map(os.fsdecode, spec.argv)) for spec in (first, *others))
    for name in {workspace.choose(variables, command) for command in commands}:
        workspace.check(name)
    chosen = workspace.named_by(variables)
    return {ENVIRONMENT_VARIABLE.encode(): os.fsencode(chosen)} if chosen else {}
