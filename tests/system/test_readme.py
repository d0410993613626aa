"""The README's commands, as a new user would type them. `test_installing` has its `pip`."""

import re
import shutil
import subprocess
import sys

import pytest

from support.cluster import ROOT
from support.dashboard import Dashboard
from support.terminal import Terminal

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]
SACCT = "JobID|Submit|Elapsed|AllocTRES\n1|2026-01-05T09:00:00|01:00:00|gres/gpu=2\n"


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_every_command_works(lab, tmp_path):
    first, second = lab.head, lab.machine("second")
    second.configure(f'joined = true\n[[host]]\nname = "box2"\naccounts_dir = "{lab.board}"')
    shutil.copytree(ROOT / "examples", first.work / "examples")
    for name, text in (("train.py", "print('trained')"), ("plot.py", ""), ("sacct.txt", SACCT)):
        (first.work / name).write_text(text)
    said = {}

    script = "".join(blocks("sh")).replace("10.0.1.1", "127.0.0.2")
    for line in script.replace("/mnt/safe", str(tmp_path)).splitlines():
        variable, command = re.fullmatch(r"(?:(\w+)=\$\()?(.*?)\)?(?: +#.*)?", line).groups()
        match command.split():
            case ["pip", *_]:
                pass
            case ["gpubus", "join", "TOKEN"]:
                second.ok("join", said["invite"])
            case ["gpubus", "dashboard"]:
                with Dashboard(first) as board:
                    assert "box2" in board.ask("/")[1]
            case ["gpubus", "top" | "shell" as name, *arguments]:
                with Terminal(first, name, *arguments) as terminal:
                    terminal.shows("succeeded" if name == "top" else "ready>")
                    terminal.type("q" if name == "top" else "exit\r")
                    assert terminal.exit_code() == 0
            case [_, name, *_]:
                options = {"env": first.env, "cwd": first.work, "text": True}
                said[name] = subprocess.check_output(["bash", "-c", command], **options).strip()
                first.env[variable or "_"] = said[name]
    subprocess.run([sys.executable, "-c", *blocks("python")], env=first.env, check=True)

    assert said["run"] == "trained" and first.until_file("note") == "finished\n"
    assert {job["state"] for job in first.json("jobs", "--all")} == {"succeeded"}
    assert all("accuracy" in said[name] for name in ("federate", "split"))
