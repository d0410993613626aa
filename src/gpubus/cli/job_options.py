"""Puts the table of job options on the command lines of the commands that make jobs."""

import argparse
import os
import re
from typing import Any, cast

from gpubus.api.submit.batch import Batch, describe_job, describe_lines
from gpubus.api.submit.options import GROUPS, KEYWORDS, JobOptions, Option
from gpubus.cli.arguments import checked
from gpubus.cli.repeated_options import refusing_repeats, warning_of_repeats
from gpubus.model.errors import InputError


def add_job_options(
    parser: argparse.ArgumentParser, *, for_shell: bool = False, for_run: bool = False
) -> None:
    """Add a flag for each job option, and the job's command after them."""
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND..."
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            if (option.in_shell or not for_shell) and (for_run or not option.only_for_run):
                group.add_argument(option.flag, help=option.help, **_argparse_keywords(option))
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="the program and its arguments, passed untouched"
    )


def add_notebook_options(parser: argparse.ArgumentParser) -> None:
    """Add the job options to `notebook`, which has no command."""
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            if option.in_shell or option.name in ("port", "fetch"):
                group.add_argument(option.flag, help=option.help, **_argparse_keywords(option))


def add_rerun_options(parser: argparse.ArgumentParser) -> None:
    """Add the job options to `rerun`. Those that it refuses are read too, to say why."""
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            if option.name != "name":
                text = option.help if option.in_rerun else argparse.SUPPRESS
                group.add_argument(option.flag, help=text, **_argparse_keywords(option))


def _argparse_keywords(option: Option) -> dict[str, Any]:
    """Return how argparse reads the option. One that is not given is None, whatever its form."""
    if option.kind.form == "switch":  # --no-warm then overrides a project's default.
        return {"action": argparse.BooleanOptionalAction}
    if option.kind.form == "flag":
        return {"action": "store_const", "const": True}
    keywords: dict[str, Any] = {"type": checked(option.kind.from_word), "metavar": option.metavar}
    if option.kind.form == "repeatable":
        keywords["action"] = "append"
    elif option.if_repeated and option.repeat_is_error:
        keywords["action"] = refusing_repeats(option.if_repeated)
    elif option.if_repeated:
        keywords["action"] = warning_of_repeats(option.if_repeated)
    return keywords


def command_of(arguments: argparse.Namespace) -> list[str]:
    """Return the job's command, without the `--` before it."""
    command: list[str] = arguments.command
    if command and command[0] == "--":
        command = command[1:]
    is_shell_line = getattr(arguments, "shell", False)  # `gpubus shell` has no --shell.
    if command and "=" in command[0] and re.fullmatch(r"\w+=.*", command[0]) and not is_shell_line:
        name = command[0].partition("=")[0]
        raise InputError(
            f"the command starts with a variable, {name}.\nGive each with its own --env."
        )
    return command


def options_of(arguments: argparse.Namespace) -> JobOptions:
    """Return the options that were given, as a Python caller would give them."""
    parsed = vars(arguments)
    options = {name: parsed[name] for name in KEYWORDS if parsed.get(name) is not None}
    options["env"] = dict(map(_variable, arguments.env or ()))
    return cast(JobOptions, options)


def _variable(word: str) -> tuple[str, str]:
    """Return the name and value for one --env. A name alone passes on its value from here."""
    name, equals_sign, value = word.partition("=")
    if equals_sign:
        return name, value
    if name not in os.environ:
        raise InputError(f"--env {name}: that variable is not set here.\nWrite --env NAME=VALUE.")
    return name, os.environ[name]


def batch_of(arguments: argparse.Namespace) -> Batch:
    """Return the job or the sweep that the command line describes."""
    options = options_of(arguments)
    command = command_of(arguments)
    grid = None
    if arguments.grid:
        from gpubus.api.submit.grids import grid_of_words

        grid = grid_of_words(arguments.grid)
    if arguments.each_line is None:
        return describe_job(command, options, arguments.array, grid)
    if arguments.array is not None:
        raise InputError("--array and --each-line are two ways to write a sweep.\nGive one.")
    if command or arguments.shell is False:
        raise InputError(
            "--each-line runs each line of its file with the shell.\n"
            f"Leave out {'the command after --' if command else '--no-shell'}."
        )
    return describe_lines(arguments.each_line, options, grid)
