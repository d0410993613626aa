"""The quickstart's commands are typed into a real cluster, and print what the page shows."""

import re
import subprocess
from typing import NamedTuple

import pytest

from support.cluster import ROOT
from support.waiting import until

PAGE = (ROOT / "docs/quickstart.md").read_text()
TOKEN = r"gpubus-[a-z0-9]{20,}(?:\.\.\.)?"

# What differs from one run to the next, and the word that stands for it in a comparison.
VARYING = {
    TOKEN: "TOKEN",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "INSTANT",
    r"\b(?:[\d.]+(?:ms|s|m|h))+\b": "DURATION",
    r"\b[\d.]+ (?:B|[KMGT]iB)\b": "SIZE",
    r"(?<=in place, in )\S+": "FOLDER",
}


class Step(NamedTuple):
    machine: str
    command: str
    output: str


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


def steps():
    """Yield each command that follows a prompt such as `box1$`, with the lines shown after it."""
    for block in blocks("console"):
        before_a_prompt, *parts = re.split(r"^(\w+)\$ (.*)\n", block, flags=re.MULTILINE)
        assert not before_a_prompt
        yield from map(Step, parts[0::3], parts[1::3], parts[2::3])


def comparable(output):
    """Return the lines of `output` without what varies, which includes the widths of columns."""
    for pattern, word in VARYING.items():
        output = re.sub(pattern, word, output)
    return [" ".join(line.split()) for line in output.splitlines()]


def type_into(machine, command):
    """Run `command` in a shell, and return both of its streams as a terminal would mix them."""
    done = subprocess.run(
        ["bash", "-c", command],
        env={**machine.env, "PYTHONUNBUFFERED": "1"},
        cwd=machine.work,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, (command, done.stdout)
    return done.stdout


@pytest.mark.system
def test_each_command_prints_what_the_page_shows(lab):
    box1, box2 = lab.head, lab.machine("box2")
    box1.configure('[[host]]\nname = "box1"\ntool_folders = []')
    box2.configure(
        f'joined = true\n[[host]]\nname = "box2"\ntool_folders = []\naccounts_dir = "{lab.board}"'
    )
    (box1.work / "train.py").write_text(*blocks("python"))
    machines = {"box1": box1, "box2": box2}
    token = user = None

    for step in steps():
        command = step.command.replace("10.0.1.1", "127.0.0.2")
        if token:
            command = re.sub(TOKEN, token, command)
        if command == "gpubus jobs":  # A reader is slower than the start of the long job.
            until(lambda: box1.show(2)["started_at"])
        output = type_into(machines[step.machine], command)

        if found := re.search(TOKEN, output):
            token = found[0]
        user = user or box1.show(1)["user"]
        shown = re.sub(r"\bann\b", user, step.output)
        assert comparable(output) == comparable(shown), step.command

    assert token, "the page's commands were not found"
