"""The `gpubus` command: finds the command's module, runs it, and turns errors into messages."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

import gpubus
from gpubus.home import collector
from gpubus.home.lean_imports import import_without
from gpubus.model.errors import GpubusError, InputError, as_printed
from gpubus.model.text import printable

Action = Callable[[argparse.Namespace], int]


class Command(NamedTuple):
    """A command, as `gpubus --help` lists it.

    Its code is in commands/NAME.py, which is loaded only when the command is used. The function
    `define_NAME` there adds the command's options to a parser, and returns the command's action.
    """

    summary: str
    example: str = ""  # The arguments of the example in the command's own help.


GROUPS = {
    "run jobs": {
        "run": Command("run a job and stream its output", "-- python train.py"),
        "submit": Command(
            "queue a job or a sweep, and print the ids", "--gpus 2 -- python train.py"
        ),
        "shell": Command("open a terminal on a GPU, or in a running job", "--time 2h"),
        "attach": Command("take up a shell that was left", "7"),
        "exec": Command("run a command in a running job", "7 -- nvidia-smi"),
        "notebook": Command("start JupyterLab on a GPU, and print its link", "--time 8h"),
        "forward": Command("open a job's ports on this machine", "7 6006"),
        "ssh-config": Command("make a job a target for ssh, rsync and VS Code", "7"),
        "ssh-proxy": Command("serve one connection for ssh, which runs this itself", "7"),
        "jobs": Command("list the jobs that are queued or running", "--all"),
        "show": Command("tell all about one job", "7"),
        "logs": Command("print the output of jobs", "7 --follow --tail 20"),
        "wait": Command("wait for jobs; exit 0 if all succeeded", "7-12 --timeout 2h"),
        "fetch": Command("bring back the files that jobs wrote", "7 results --only '*.pt'"),
        "results": Command("compare jobs' parameters and metrics", "--sweep 7 --sort loss"),
        "data": Command("push, list and remove data sets", "push ./cifar --name cifar"),
    },
    "change jobs": {
        "cancel": Command("stop jobs, or take them off the queue", "--name sweep"),
        "rerun": Command("submit ended jobs again", "7-12 --failed"),
        "hold": Command("keep waiting jobs from starting", "7-12"),
        "release": Command("let held jobs start", "--sweep 7"),
        "update": Command("change the priority or limits of jobs", "7 --time 12h"),
        "prune": Command("free the disk that ended jobs hold", "--older-than 30d --history"),
    },
    "watch the cluster": {
        "hosts": Command("list the hosts and what their GPUs are doing", "--json"),
        "speeds": Command("tell how fast each model of GPU is, for each command", "train.py"),
        "top": Command("watch the GPUs and the queue, live"),
        "dashboard": Command("serve the same to a browser, and metrics", "--port 8470"),
        "usage": Command("give GPU-hours and waits by user", "--since 7d"),
        "audit": Command("tell who changed what", "--since 7d"),
        "tap": Command("print a VLAN's frames as they pass", "--kind job_done --json"),
    },
    "look after this machine": {
        "up": Command("start this home's services", "--emulate-gpus 4x24G"),
        "down": Command("stop this home's services", "--drain"),
        "restart": Command("replace the services, as after an upgrade; jobs keep running"),
        "status": Command("show the services, endpoints and versions", "--json"),
        "doctor": Command("check this machine and its cluster, and say what to fix"),
        "serve": Command(
            "run one service in the foreground", "host --scenario lab.toml --name host0"
        ),
        "completion": Command("print a script for a shell's Tab key", "bash"),
    },
    "add and remove machines and users": {
        "invite": Command("print a token that lets one member join", "--host box2"),
        "join": Command("join the cluster that a token is for", "TOKEN"),
        "members": Command("list the users, hosts, routers and invitations", "--json"),
        "revoke": Command("cut a member off", "box2"),
        "deploy": Command("install or upgrade a whole cluster over ssh", "lab.toml"),
        "vlan": Command("start another VLAN's bus here", "add 20 --listen 10.0.2.1"),
        "pilots": Command(
            "borrow hosts from Slurm while jobs wait", "slurm --partition gpu --max 4"
        ),
        "drain": Command("give a host no more jobs; those that it has go on", "box2"),
        "resume": Command("give a drained host jobs again", "box2"),
        "forget": Command("give up on a silent host and its jobs", "box2"),
    },
    "survive a dead head": {
        "standby": Command("keep a copy of the head on another host", "box2"),
        "takeover": Command("make this standby the head, once the head is dead"),
        "backup": Command("save the head, keys included, in one file", "lab.tar.gz"),
        "restore": Command("put a backup in place, and start the head", "lab.tar.gz"),
    },
    "train and experiment": {
        "federate": Command("train on data that stays on its machines", "fashion.toml"),
        "split": Command("train a model that is cut between clients and a server", "fashion.toml"),
        "emulate": Command("play a scenario as real processes", "lab.toml --out real"),
        "simulate": Command(
            "play a scenario or a trace in virtual time",
            "--trace jobs.csv --cluster 16x8 --queue fifo,auto",
        ),
        "report": Command("summarize a run or this cluster, with an HTML page", "real"),
        "parity": Command("check that two runs agree", "real simulated --plot-out p.png"),
        "plot": Command("draw a split run's timeline", "timeline runs/fashion --out t.pdf"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}


class Parser(argparse.ArgumentParser):
    """A parser that raises InputError, and keeps the line breaks of a command's description."""

    def format_help(self) -> str:
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        return super().format_help()

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("is_intermixed"):  # Options may stand between the command's words.
            return self.parse_intermixed_args(args, namespace)
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.\n`{self.prog} --help` lists the options.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit code."""
    _fill_closed_streams()
    code = _run(argv)
    if code == 128 + signal.SIGINT and (os.isatty(0) or os.isatty(2)):
        # A shell stops a loop on Ctrl-C only if the command itself dies of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return code


def _fill_closed_streams() -> None:
    """Open /dev/null for each closed standard stream, so that no file or socket takes its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _run(argv: Sequence[str] | None) -> int:
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except GpubusError as error:
        return _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python's last flush would fail otherwise.
        return 128 + signal.SIGPIPE
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        return _fail(f"{where}{error.strerror or error}.", 1)
    return code


def _dispatch(argv: list[str]) -> int:
    if argv[:1] == ["help"]:
        argv = [*argv[1:2], "--help"]
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "--version"):
        print(f"gpubus {gpubus.__version__}" if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        from gpubus.home.tables import suggestion

        raise InputError(f"{name!r} is not a gpubus command.\n{suggestion(name, COMMANDS)}")
    command = COMMANDS[name]
    parser = Parser(
        f"gpubus {name}",
        description=f"{command.summary[0].upper()}{command.summary[1:]}.",
        epilog=f"example:\n  gpubus {name} {command.example}".rstrip(),
        # argparse makes a formatter for each option, and without a width imports shutil for one.
        formatter_class=lambda prog: argparse.HelpFormatter(prog, width=80),
        allow_abbrev=False,
    )
    collector.hold_off()
    # msgspec needs that package only before Python 3.11, and loading it adds 13 ms to a command.
    import_without("msgspec", optional=("typing_extensions",))
    action = define(name, parser)
    collector.settle(stays_rare=True)  # A sweep or a listing is many objects, and no garbage.
    return action(parser.parse_args(argv[1:]))


def define(name: str, parser: argparse.ArgumentParser) -> Action:
    """Load a command, add its options to the parser, and return its action."""
    file_name = name.replace("-", "_")
    module = import_module(f"gpubus.cli.commands.{file_name}")
    action: Action = getattr(module, f"define_{file_name}")(parser)
    return action


def _overview() -> str:
    lines = ["usage: gpubus COMMAND [OPTIONS]", "", "One job queue for a lab's GPUs.", ""]
    for heading, commands in GROUPS.items():
        lines.append(f"{heading}:")
        lines += [f"  {name:<12}{command.summary}" for name, command in commands.items()]
        lines.append("")
    lines += ["`gpubus COMMAND --help` has the options.", ""]
    lines += ["example:", "  gpubus run -- python train.py"]
    return "\n".join(lines)


def _fail(message: str, code: int) -> int:
    print(as_printed("\n".join(map(printable, message.split("\n")))), file=sys.stderr)
    return code
