"""A project's `.gpubus.toml`: defaults for the options of the jobs submitted from inside it."""

import os
from contextlib import suppress
from typing import Any, cast

from gpubus.api.submit.env import File, Variable, list_env_files, read_variables
from gpubus.api.submit.options import OPTIONS, JobOptions, Option
from gpubus.api.submit.specs import common_spec
from gpubus.api.submit.values import GIT_ROOT, list_hosts, list_paths
from gpubus.model.checks import is_boolean, is_whole
from gpubus.model.errors import InputError

NAME = ".gpubus.toml"
PROJECT_FORMAT = 1


def find_project(cwd: str) -> str | None:
    """Return the nearest project file at or above `cwd`, up to the top of a git repository.

    The file's setup line would run as the submitter. So a file counts only if it belongs to the
    submitter or to the owner of `cwd`.
    """
    folder = cwd
    while True:
        path = os.path.join(folder, NAME)
        with suppress(OSError):
            if os.stat(path).st_uid in (os.getuid(), os.stat(cwd).st_uid):
                return path
        if folder == "/" or os.path.lexists(os.path.join(folder, ".git")):
            return None
        folder = os.path.dirname(folder)


def find_repository(cwd: str) -> str | None:
    """Return the top of the git repository that `cwd` is in, if it is in one."""
    folder = cwd
    while not os.path.lexists(os.path.join(folder, ".git")):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def read_project(file: str) -> tuple[dict[str, Any], dict[str, Variable]]:
    """Return the file's defaults by option, and the variables that its `env_file` and `env` give.

    An error names the line that is wrong.
    """
    from pathlib import Path

    from gpubus.home.files import check_format
    from gpubus.home.tables import Place, parse_toml, suggestion
    from gpubus.home.texts import read_text

    path = Path(file)
    defaults = {}
    from_env_files: dict[str, Variable] = {}
    for spelled, value in parse_toml(read_text(path), path, keep_case=True).items():
        name = spelled.lower().replace("-", "_")
        where = Place(path).of(spelled.lower())
        if name == "format" and is_whole(value):
            check_format(path, value, PROJECT_FORMAT)
            continue
        if name not in OPTIONS or name in defaults:
            hint = "It is given twice." if name in defaults else suggestion(name, OPTIONS)
            raise InputError(f"{where}: {spelled!r} is not a job option.\n{hint}")
        defaults[name] = _from_toml(OPTIONS[name], value, os.path.dirname(file))
        try:
            _check_default(OPTIONS[name], defaults[name])
            if name == "env_file":
                defaults[name] = _env_files_at_hand(defaults[name])
                from_env_files = read_variables(defaults[name], None)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    return defaults, from_env_files | read_variables(None, defaults.get("env"), file)


def _env_files_at_hand(option: object) -> list[File]:
    """Return a project's env files, less those that stayed out of this job's own snapshot.

    A child gets the variables of those files from its parent.
    """
    files = list_env_files(option)
    if all(map(os.path.exists, files)):
        return files
    from gpubus.home.job_key import key_of_this_job

    key = key_of_this_job()
    return list(filter(os.path.exists, files)) if key and key.workspace else files


def with_defaults(options: JobOptions, defaults: dict[str, Any]) -> JobOptions:
    """Return the given options, with those of the project's defaults that still apply."""
    given = {name: value for name, value in options.items() if value is not None}
    overridden = {each.rival for each in OPTIONS.values() if each.rival and given.get(each.name)}
    if given.get("in_place"):  # The job then reads the local folder that a data set was made from.
        overridden.add("data")
    if given.get("inputs"):  # They decide whether the job needs a snapshot.
        overridden.add("in_place")
    if given.get("host"):
        overridden.add("exclude")
    chosen = {}
    for name, default in defaults.items():
        option = OPTIONS[name]
        if name in overridden or (option.needs_a_gpu and given.get("gpus") == 0):
            continue
        chosen[name] = default
        if name == "exclude":
            given[name] = list_hosts(default, name) + list_hosts(given.get(name, ()), name)
        elif option.adds_to_default:
            given[name] = list_paths(default, name) + list_paths(given.get(name), name)
    if not (chosen | given).get("checkpoint"):
        chosen.pop("checkpoint_every", None)
    return cast(JobOptions, chosen | given)


def _from_toml(option: Option, value: Any, folder: str) -> Any:
    """Return a TOML value as a Python caller would give it. The file is in `folder`."""
    if option.name == "root" and value == GIT_ROOT:
        return value
    if option.name == "image" and value and isinstance(value, str):
        from gpubus.api.submit.images import from_folder

        return from_folder(value, folder)
    if option.kind.is_path and isinstance(value, str):
        return os.path.join(folder, os.path.expanduser(value))
    if option.kind.is_path and isinstance(value, list):
        return [_from_toml(option, each, folder) for each in value]
    if option.name == "env" and isinstance(value, dict):  # TOML invites SEED = 1, with no quotes.
        return {name: str(v) if type(v) in (int, float) else v for name, v in value.items()}
    return value


def _check_default(option: Option, value: object) -> None:
    name = option.name
    if not option.in_project:
        raise InputError(f"{name} cannot have a default.\nGive it with the jobs that it is for.")
    if option.kind.form in ("switch", "flag") and not is_boolean(value):
        raise InputError(f"{name} must be true or false, without quotes.")
    if option.field is None:  # The spec has no use for this option, and would not check it.
        option.kind.read(value, name)
    common_spec({name: value})
