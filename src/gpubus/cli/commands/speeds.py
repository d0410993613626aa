"""`speeds`: tells how fast each model of GPU is, in general and for each command."""

import argparse
from collections.abc import Sequence

from gpubus.api.speeds import most_run_first, speeds_in_json
from gpubus.cli.arguments import add_json
from gpubus.cli.connection import connect
from gpubus.cli.main import Action
from gpubus.cli.tables import drop_to_fit, print_json, print_line, print_table
from gpubus.cli.terminal import say
from gpubus.messages.speeds import Basis, CommandSpeeds, ModelSpeed, Source, SpeedOn, SpeedPage
from gpubus.model.text import printable
from gpubus.model.units import counted, format_duration
from gpubus.services.client.speeds import list_speeds, unmatched_warning

COMMANDS_SHOWN = 10
UNNAMED = "unnamed"
_SOURCE_IN_WORDS: dict[Source, str] = {
    "set": "the admin's setting",
    "measured": "doctor --deep",
    "nvml": "NVML's figures",
    "name": "its name",
    "unknown": "nothing yet",
}
_BASIS_IN_WORDS: dict[Basis, str] = {
    "progress": "steps a second",
    "run_time": "run times",
    "similar": "similar commands",
    "general": "the general speed",
}
# The first of these whose factor covers a speed's uncertainty describes it. Beyond, it is a guess.
_CONFIDENCE = (("sure", 1.15), ("fairly sure", 1.4), ("rough", 2.0))


def define_speeds(parser: argparse.ArgumentParser) -> Action:
    parser.description = (
        "Tell how fast each model of GPU is, and how fast each command is on it.\n"
        "Commands are learnt from their steps a second and their run times."
    )
    parser.add_argument(
        "text", nargs="?", metavar="TEXT", help="only commands with this in their line or name"
    )
    parser.add_argument("--user", metavar="NAME", help="only this user's commands")
    parser.add_argument(
        "--all", action="store_true", help=f"every command, not just the first {COMMANDS_SHOWN}"
    )
    add_json(parser)
    return _speeds


def _speeds(arguments: argparse.Namespace) -> int:
    with connect() as session:
        page = session.run(list_speeds(session.core))
    wanted = (each for each in page.commands if _matches(each, arguments.text, arguments.user))
    page = page._replace(commands=tuple(wanted))
    if arguments.json:
        print_json(speeds_in_json(page))
    elif page.models:
        _print_models(page.models)
        _print_commands(page, arguments, own_user=session.user)
    else:
        say("this cluster has no GPU. Add a host with: gpubus up --host")
    for typed in page.unmatched:
        say(f"warning: {unmatched_warning(typed)}")
    return 0


def _matches(command: CommandSpeeds, text: str | None, user: str | None) -> bool:
    if user is not None and command.user != user:
        return False
    return text is None or text.casefold() in f"{command.name}\n{command.command}".casefold()


def _print_models(models: Sequence[ModelSpeed]) -> None:
    print_line("In general, on a scale where a V100 has 1 at first:")
    _print_rows([_model_row(model) for model in models], spare=("GPUS", "AT FIRST"))


def _model_row(model: ModelSpeed) -> dict[str, object]:
    return {
        "MODEL": model.model or UNNAMED,
        "GPUS": model.gpus,
        "AT FIRST": _figure(model.starting_speed),
        "SPEED": _figure(model.speed),
        "HOW SURE": _how_sure(model.speed, model.uncertainty),
        "GOING BY": _evidence(model),
    }


def _evidence(model: ModelSpeed) -> str:
    if not model.commands:
        return _SOURCE_IN_WORDS[model.source]
    commands = counted(model.commands, "command")
    if model.source == "unknown":
        return commands
    return f"{_SOURCE_IN_WORDS[model.source]} and {commands}"


def _print_commands(page: SpeedPage, arguments: argparse.Namespace, own_user: str) -> None:
    """Print a table for each command: the user's own first, and then those that have run most."""
    if len(page.models) == 1:
        say("every GPU is of one model, so there is nothing to compare commands on.")
        return
    if not page.commands:
        is_filtered = arguments.text is not None or arguments.user is not None
        say("no such command has been timed." if is_filtered else "no command has been timed yet.")
        return
    commands = sorted(most_run_first(page.commands), key=lambda each: each.user != own_user)
    shown = commands if arguments.all else commands[:COMMANDS_SHOWN]
    for command in shown:
        print()
        print_line(printable(_heading(command)))
        rows = [_row(command, speed) for speed in command.speeds]
        _print_rows(rows, spare=("RUN TIME", "STEPS/S", "LAST RUNS"))
    if left_out := len(commands) - len(shown):
        say(f"{counted(left_out, 'more command')}: add --all, or a word of the one that you want.")


def _heading(command: CommandSpeeds) -> str:
    remarks = [command.user]
    if command.name not in command.command:
        remarks.append(f"named {command.name}")
    if command.gpus != 1:
        remarks.append(f"on {counted(command.gpus, 'GPU')}")
    if command.is_family:
        remarks.append("with any numbers")
    return f"{command.command} ({', '.join(remarks)}), where its fastest model is 1:"


def _row(command: CommandSpeeds, speed: SpeedOn) -> dict[str, object]:
    is_of_its_own_runs = command.is_family and speed.basis == "similar"
    return {
        "MODEL": speed.model or UNNAMED,
        "SPEED": _figure(speed.speed),
        "HOW SURE": _how_sure(speed.speed, speed.uncertainty),
        "GOING BY": "their runs" if is_of_its_own_runs else _BASIS_IN_WORDS[speed.basis],
        "LAST RUNS": speed.runs,
        "STEPS/S": _figure(speed.steps_per_s) if speed.steps_per_s else None,
        "RUN TIME": format_duration(speed.run_s) if speed.run_s else None,
    }


def _print_rows(rows: Sequence[dict[str, object]], spare: Sequence[str]) -> None:
    """Print a table. On a narrow terminal, the `spare` columns are left out in that order."""
    columns = {title: [row[title] for row in rows] for title in rows[0]}
    drop_to_fit(columns, spare)
    print_table(list(columns), list(zip(*columns.values(), strict=True)), is_fitted=True)


def _how_sure(speed: float, uncertainty: float) -> str:
    """Return a word for the uncertainty, and the range in which the speed is likely to lie."""
    word = next((word for word, factor in _CONFIDENCE if uncertainty <= factor), "a guess")
    return f"{word}: {_figure(speed / uncertainty)} to {_figure(speed * uncertainty)}"


def _figure(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"
