"""The options of `run` and `submit`."""

import argparse
import os
import re
from typing import cast

from gpubus.api.options import Batch, JobOptions, describe_jobs
from gpubus.cli.arguments import count, duration
from gpubus.model.errors import InputError

_SWITCH = argparse.BooleanOptionalAction  # So that --no-warm overrides a project's default.


def add_job_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND..."
    add = parser.add_argument_group("the job").add_argument
    add("--name", help="a name to list, wait for and cancel it by (default: its script's)")
    add("--shell", action=_SWITCH, help="run the one argument with the shell")
    add("--warm", action=_SWITCH, help="fork a python command from a process with torch loaded")
    add("--time", type=duration, metavar="T", help="stop it after this long, such as 90s or 1h30m")
    add("--grace", type=duration, metavar="T", help="from SIGTERM to SIGKILL (default 10s)")
    add("--estimate", type=duration, metavar="T", help="its likely run time, for the sjf order")
    add("--failover", action=_SWITCH, help="start it again elsewhere if its host goes silent")

    add = parser.add_argument_group("where it runs").add_argument
    add("--gpus", type=count, metavar="N", help="whole GPUs on one host (default 1)")
    add(
        "--nodes", type=count, metavar="N", help="a gang: once on each of N hosts, with --gpus each"
    )
    add(
        "--ranks",
        type=count,
        metavar="N",
        help="a gang: once for each of N GPUs, wherever they are",
    )
    add("--host", metavar="NAME", help="only on this host")
    add("--vlan", type=count, metavar="ID", help="only on this VLAN")
    add("--needs", action="append", metavar="PATH", help="only where this path exists; repeatable")
    add("--wait-for-host", action=_SWITCH, help="queue it although no known host could run it")

    add = parser.add_argument_group("its files and environment").add_argument
    add("--in-place", action="store_const", const=True, help="in this folder, on hosts that see it")
    add(
        "--snapshot", action="store_const", const=True, help="in a copy of this folder, on any host"
    )
    add(
        "--include",
        action="append",
        metavar="GLOB",
        help="take a snapshot, with these ignored files too",
    )
    add("--requirements", metavar="FILE", help="run in a virtual environment with these packages")
    add("--setup", metavar="SHELL", help="a line to run first, such as 'conda activate x'")
    add("--env", action="append", default=[], metavar="K[=V]", help="set a variable; repeatable")
    add("--env-file", action="append", metavar="FILE", help="a file of K=V lines; repeatable")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="the program and its arguments, passed untouched"
    )


def batch_of(arguments: argparse.Namespace) -> Batch:
    env = {}
    for entry in arguments.env:
        key, given, value = entry.partition("=")
        if not given and key not in os.environ:
            raise InputError(
                f"--env {key}: that variable is not set here.\nWrite --env NAME=VALUE."
            )
        env[key] = value if given else os.environ[key]
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if command and re.fullmatch(r"\w+=.*", command[0]) and not arguments.shell:
        name = command[0].partition("=")[0]
        raise InputError(
            f"the command starts with a variable, {name}.\nGive each with its own --env."
        )
    chosen = {key: getattr(arguments, key) for key in JobOptions.__annotations__} | {"env": env}
    options = {key: value for key, value in chosen.items() if value is not None}
    return describe_jobs([command], cast(JobOptions, options))
