"""What is known of the GPUs' speeds, as users see it: the fields of `gpubus speeds --json`."""

from typing import Any

from gpubus.messages.speeds import CommandSpeeds, ModelSpeed, SpeedOn, SpeedPage


def speeds_in_json(page: SpeedPage) -> dict[str, Any]:
    return {
        "models": [_model(model) for model in page.models],
        "commands": [_command(command) for command in most_run_first(page.commands)],
        "unmatched_settings": list(page.unmatched),
    }


def most_run_first(commands: tuple[CommandSpeeds, ...]) -> list[CommandSpeeds]:
    def order(command: CommandSpeeds) -> tuple[int, str, str]:
        return -sum(each.runs for each in command.speeds), command.user, command.command

    return sorted(commands, key=order)


def _model(model: ModelSpeed) -> dict[str, Any]:
    return {
        "model": model.model or None,
        "speed": model.speed,
        "uncertainty": model.uncertainty,
        "starting_speed": model.starting_speed,
        "source": model.source,
        "commands": model.commands,
        "gpus": model.gpus,
        "hosts": list(model.hosts),
    }


def _command(command: CommandSpeeds) -> dict[str, Any]:
    return {
        "user": command.user,
        "name": command.name,
        "command": command.command,
        "gpus": command.gpus,
        "family": command.is_family,
        "speeds": [_speed_on(each) for each in command.speeds],
    }


def _speed_on(speed: SpeedOn) -> dict[str, Any]:
    return {
        "model": speed.model or None,
        "speed": speed.speed,
        "uncertainty": speed.uncertainty,
        "basis": speed.basis,
        "runs": speed.runs,
        "steps_per_s": speed.steps_per_s,
        "run_s": speed.run_s,
    }
