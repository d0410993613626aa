"""Stands in for crontab, systemctl or loginctl, as its first argument says.

Its state is in the folder $STAND_INS. A file there named `refuse-WORD` makes it refuse any command
with that word, and its systemctl really starts and stops a unit's main process.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["STAND_INS"])


def crontab(flag):
    table = FOLDER / "table"
    if flag == "-":
        table.write_bytes(sys.stdin.buffer.read())
    elif table.exists():
        sys.stdout.buffer.write(table.read_bytes())
    else:
        sys.exit("no crontab for you")


def loginctl(*words):
    if "enable-linger" in words:
        (FOLDER / "linger").touch()
    else:
        print(f"Linger={'yes' if (FOLDER / 'linger').exists() else 'no'}")


def systemctl(*words):
    verb, *rest = (word for word in words if not word.startswith("--"))
    link = FOLDER / "enabled" / os.path.basename(rest[0] if rest else "")
    if verb == "is-system-running":
        print("running" if (FOLDER / "booted").exists() else "offline")
    elif verb == "enable":
        link.unlink(missing_ok=True)
        link.symlink_to(rest[0])
    elif verb == "disable":
        link.unlink()
    elif verb == "show":
        print(f"MainPID={main_pid(link.name)}")
    elif verb == "start" and not main_pid(link.name):
        start(link)
    elif verb == "stop" and (pid := main_pid(link.name)):
        os.kill(pid, signal.SIGTERM)
        while main_pid(link.name):
            time.sleep(0.01)


def start(unit):
    line = unit.read_text().split("ExecStart=")[1].split("\n")[0]
    command = shlex.split(line.replace("%%", "%").replace("$$", "$"))
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(command, env={"PATH": os.defpath}, start_new_session=True, **quiet)
    (FOLDER / f"{unit.name}.pid").write_text(str(process.pid))


def main_pid(name):
    try:
        pid = int((FOLDER / f"{name}.pid").read_text())
        return 0 if ") Z " in Path(f"/proc/{pid}/stat").read_text() else pid
    except OSError:
        return 0


if __name__ == "__main__":
    if any((FOLDER / f"refuse-{word}").exists() for word in sys.argv[1:]):
        sys.exit("Access denied")
    {"crontab": crontab, "loginctl": loginctl, "systemctl": systemctl}[sys.argv[1]](*sys.argv[2:])
