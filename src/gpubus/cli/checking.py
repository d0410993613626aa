"""`doctor`: prints each finding, with its fix."""

import argparse
from collections import Counter
from itertools import chain

from gpubus.cli.arguments import add_json
from gpubus.cli.main import Action
from gpubus.cli.tables import print_json
from gpubus.cli.terminal import say
from gpubus.cluster.doctor import cards, disks, network
from gpubus.home.paths import Home
from gpubus.model.text import printable
from gpubus.model.units import counted


def define_doctor(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Check this machine and its cluster, and say what to fix. Exit 1 on a FAIL."
    )
    add_json(parser)
    return _doctor


def _doctor(arguments: argparse.Namespace) -> int:
    home, findings = Home.locate(), []
    for finding in chain(cards.examine(), disks.examine(home), network.examine(home)):
        findings.append(finding)
        if not arguments.json:
            verdict = finding.verdict if finding.verdict == "ok" else finding.verdict.upper()
            print(f"{verdict:<6}{finding.check:<14}{printable(finding.detail)}", flush=True)
            for line in finding.fix.splitlines() if finding.fix else ():
                print(f"{'':<20}{printable(line)}")
    verdicts = Counter(finding.verdict for finding in findings)
    if arguments.json:
        print_json([finding._asdict() for finding in findings])
    else:
        say(f"{counted(verdicts['fail'], 'failure')} and {counted(verdicts['warn'], 'warning')}.")
    return 1 if verdicts["fail"] else 0
