"""`doctor`: checks this machine and its cluster, and prints each finding with its fix."""

import argparse
import os
from collections import Counter
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import chain

from gpubus.api.connection.locate import find_cluster
from gpubus.cli.arguments import add_json
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.signals import treat_termination_as_ctrl_c
from gpubus.cli.tables import print_json
from gpubus.cli.terminal import say
from gpubus.cluster.doctor import containers, disks, gpus, head, network
from gpubus.cluster.doctor.deep.examination import Examination
from gpubus.cluster.doctor.deep.jobs import Software, probe_jobs
from gpubus.cluster.doctor.findings import Finding, failure
from gpubus.home.paths import Home
from gpubus.home.requirements.kinds import files_behind
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.text import printable
from gpubus.model.units import counted


def define_doctor(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Check this machine and its cluster, and say what to fix. Exit 1 on a FAIL."
    )
    add_json(parser)
    parser.add_argument(
        "--deep", action="store_true", help="also run short jobs on every free GPU of every host"
    )
    deep = parser.add_argument_group("with --deep")
    deep.add_argument(
        "--host", action="append", default=[], metavar="NAME", help="only this host; repeatable"
    )
    deep.add_argument(
        "--python", metavar="PATH", help="the interpreter that has torch on the hosts"
    )
    deep.add_argument(
        "--requirements", metavar="FILE", help="install these packages, as `run` does"
    )
    deep.add_argument("--setup", metavar="SHELL", help="run this line first, as `run` does")
    return _doctor


def _doctor(arguments: argparse.Namespace) -> int:
    home = Home.locate()
    software = _software(arguments)
    if not arguments.deep and (arguments.host or software != Software()):
        raise InputError("those options are for the jobs that --deep runs.\nAdd --deep.")
    findings = []
    with closing(_examine(home, arguments, software)) as examination:
        for finding in examination:
            findings.append(finding)
            if not arguments.json:
                _print(finding)
    verdicts = Counter(finding.verdict for finding in findings)
    if arguments.json:
        print_json([finding._asdict() for finding in findings])
    else:
        total = f"{counted(verdicts['fail'], 'failure')} and {counted(verdicts['warn'], 'warning')}"
        say(f"{total}; {verdicts['skip']} skipped." if verdicts["skip"] else f"{total}.")
    return 1 if verdicts["fail"] else 0


def _software(arguments: argparse.Namespace) -> Software:
    """Return the options with whole paths, since the doctor's jobs have a folder of their own."""
    python = arguments.python
    requirements = arguments.requirements
    if python and "/" in python:
        python = os.path.abspath(python)
    if requirements:
        requirements = files_behind(os.path.expanduser(requirements), os.getcwd())[0]
    return Software(python=python, requirements=requirements, setup=arguments.setup)


def _examine(
    home: Home, arguments: argparse.Namespace, software: Software
) -> Generator[Finding, None, None]:
    if arguments.deep:
        with suppress(GpubusError):  # The ordinary checks say why a cluster cannot start.
            find_cluster(home, start=True)
    yield from chain(
        gpus.examine(),
        containers.examine(home),
        disks.examine(home),
        head.examine(home),
        network.examine(home),
    )
    if not arguments.deep:
        return
    # However the doctor is stopped, it must cancel the jobs that are holding GPUs.
    treat_termination_as_ctrl_c()
    try:
        with connect() as session, probe_jobs(session, home, software) as jobs:
            yield from Examination(jobs, tell=say).run(only=arguments.host)
    except InputError:
        raise
    except GpubusError as error:
        yield failure("deep checks", error, "Mend what is reported above, and run this again.")


def _print(finding: Finding) -> None:
    verdict = finding.verdict if finding.verdict == "ok" else finding.verdict.upper()
    print(f"{verdict:<6}{finding.check:<14}{printable(finding.detail)}", flush=True)
    for line in (finding.fix or "").splitlines():
        print(f"{'':<20}{printable(line)}", flush=True)
