"""Warns at submit of a script that its job will not find, or that was written for another queue.

Whether a file is missing depends on where the job runs, and the scheduler may yet choose between in
place and a snapshot. So the findings come in three parts: what holds anywhere, what holds only in
place on this machine, and the files that a snapshot must have.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpubus.api.submit.scripts import Script, may_make_files, scripts_of
from gpubus.api.submit.slurm_warnings import slurm_warnings
from gpubus.messages.specs import JobSpec
from gpubus.model.text import some_of

FIRST_JOBS_CHECKED = 200
MOST_JOBS_CHECKED = 1000
_MOST_NAMES_COMPARED = 2000  # For "did you mean", in a folder that may hold a data set.


class ScriptFindings(NamedTuple):
    """What `check_scripts` found, in the three parts that the module's docstring names."""

    warnings: Sequence[str] = ()
    in_place_warnings: Sequence[str] = ()  # Another host may have what this machine lacks.
    snapshot_needs: Sequence[str] = ()  # Files that exist here, named as the commands name them.


def sample_of(specs: Sequence[JobSpec], *, is_array: bool) -> list[JobSpec]:
    """Return the jobs that are worth checking, so that a huge sweep costs as little as a small one.

    Those are the first ones, the last, and each that differs from the others in more than digits.
    """
    if len(specs) <= FIRST_JOBS_CHECKED:
        return list(specs)
    by_form: dict[bytes, JobSpec] = {}
    if not is_array:  # An array's jobs differ only in their indexes.
        for spec in specs:
            by_form.setdefault(b" ".join(spec.argv).translate(None, b"0123456789"), spec)
            if len(by_form) >= MOST_JOBS_CHECKED - FIRST_JOBS_CHECKED:
                break
    return [*specs[:FIRST_JOBS_CHECKED], *by_form.values(), specs[-1]]


def check_scripts(specs: Sequence[JobSpec], env: Mapping[bytes, bytes]) -> ScriptFindings:
    """Look at the scripts of these jobs, which share their options and this environment."""
    first = specs[0]
    commands = dict.fromkeys(spec.argv for spec in specs)
    scripts = list(dict.fromkeys(script for argv in commands for script in scripts_of(argv)))
    warnings = slurm_warnings(
        first, commands, [each.path for each in scripts if not each.is_on_path], env
    )
    if first.setup and may_make_files(os.fsdecode(first.setup)):
        return ScriptFindings(warnings=warnings)

    search_path = os.fsdecode(env.get(b"PATH", os.fsencode(os.defpath))).split(os.pathsep)
    scripts = [each for each in scripts if not each.may_be_made]
    files = [each for each in scripts if not each.is_on_path]
    present = [path for each in files if (path := _file_of(each))]
    if first.after or first.after_any or first.inputs:  # One of those jobs may make the script.
        return ScriptFindings(warnings=warnings, snapshot_needs=present)

    folder = os.fsdecode(first.cwd)
    if first.data:
        mounts = {mount.path for spec in specs for mount in spec.data}
        prefixes = tuple(os.path.join(folder, os.fsdecode(path), "") for path in mounts)
        files = [each for each in files if not os.path.abspath(each.path).startswith(prefixes)]
        present = [path for each in files if (path := _file_of(each))]
    missing = [each for each in files if _is_missing(each, search_path)]
    ours = [each for each in missing if _is_in_folder(each.path, folder)]
    # The folder may have a link to, or be part of, a path that only a host or an image has.
    if first.needs or first.image:
        ours = [each for each in ours if not os.path.isabs(each.path)]
    warnings += _missing_warnings(ours) + _mode_warnings(files)

    in_place_warnings = []
    if first.shared is None and not first.image:  # Otherwise it may see other files than these.
        in_place_warnings += _missing_warnings([each for each in missing if each not in ours])
        if not first.setup and not first.requirements:
            programs = [each.path for each in scripts if each.is_on_path]
            in_place_warnings += _program_warnings(programs, search_path)
    return ScriptFindings(
        warnings=warnings, in_place_warnings=in_place_warnings, snapshot_needs=present
    )


def snapshot_warnings(needed: Iterable[str], spec: JobSpec, sent: Collection[bytes]) -> list[str]:
    """Return warnings for the `needed` files that a job will not get from its snapshot.

    `sent` has the paths in the job's snapshot, from its top.
    """
    top = os.fsdecode(spec.cwd)
    start = os.fsdecode(spec.starting_folder())
    left_out, outside, absolute = [], [], []
    for path in needed:
        relative = os.path.relpath(os.path.join(start, path), top)
        is_inside = relative.split("/")[0] != ".."
        is_sent = relative == "." or os.fsencode(relative) in sent
        if os.path.isabs(path):
            if is_sent:  # Any other may well be on the host, under the same name.
                absolute.append(path)
        elif not is_inside:
            outside.append(path)
        elif not is_sent and not spec.inputs and not _is_behind_a_link(relative, top):
            left_out.append(os.path.normpath(path))
    warnings = []
    if left_out:
        advice = f"Bring it along with --include {left_out[0]}."
        if os.path.basename(os.path.dirname(left_out[0])) == "bin":
            advice = "For a virtual environment on the host, use --requirements."
        warnings.append(
            f"the command runs {some_of(left_out)}, which the snapshot leaves out.\n{advice}"
        )
    if outside:
        warnings.append(
            f"the command runs {some_of(outside)}, which is outside this folder and so is not in "
            "the snapshot.\nName a folder that holds all of the code with --root."
        )
    if absolute:
        warnings.append(
            f"the command runs {some_of(absolute)} by its full path, and so not the snapshot's "
            f"copy.\nName it from this folder: ./{os.path.relpath(absolute[0], start)}"
        )
    return warnings


def _file_of(script: Script) -> str | None:
    """Return the path of the script's file, if it exists here."""
    candidates = [script.path]
    if script.kind == "module":
        candidates = [f"{script.path}.py", f"{script.path}/__main__.py"]
    return next((path for path in candidates if os.path.exists(path)), None)


def _is_missing(script: Script, search_path: Sequence[str]) -> bool:
    if script.kind == "module":
        # A module may be installed anywhere, unless its package is here and so hides any other.
        package, name = os.path.split(script.path)
        if not package or not os.path.isfile(f"{package}/__init__.py"):
            return False
        return not any(entry.partition(".")[0] == name for entry in _names_in(package))
    try:
        os.stat(script.path)
    except (FileNotFoundError, NotADirectoryError):
        # A shell also looks on PATH for a script that it is given by its bare name.
        may_be_on_path = "/" not in script.path and not script.path.endswith(".py")
        return not (may_be_on_path and _is_on_path(script.path, search_path))
    except OSError:  # We may not look, and the job's account perhaps may.
        pass
    return False


def _is_in_folder(path: str, folder: str) -> bool:
    """Tell whether a path is the project's own, and so the same on whichever host."""
    real = os.path.realpath(path)
    is_plainly_relative = not os.path.isabs(path) and real == os.path.abspath(path)
    return is_plainly_relative or real.startswith(f"{folder}/")


def _is_behind_a_link(relative: str, top: str) -> bool:
    parent = os.path.dirname(os.path.join(top, relative))
    return os.path.realpath(parent) != parent


def _is_on_path(name: str, search_path: Sequence[str]) -> bool:
    return any(os.access(os.path.join(folder, name), os.F_OK) for folder in search_path)


def _missing_warnings(scripts: Sequence[Script]) -> list[str]:
    if not scripts:
        return []
    import difflib

    paths = [f"{each.path}.py" if each.kind == "module" else each.path for each in scripts]
    paths = list(dict.fromkeys(paths))
    folder, name = os.path.split(paths[0])
    names = _names_in(folder)[:_MOST_NAMES_COMPARED]
    advice = "Check its name and the folder that you are in, or make it before the job starts."
    if len(paths) == 1 and (nearest := difflib.get_close_matches(name, names, n=1, cutoff=0.75)):
        advice = f"Did you mean {os.path.join(folder, nearest[0])}?"
    verb = "does" if len(paths) == 1 else "do"
    return [f"the command runs {some_of(paths)}, which {verb} not exist.\n{advice}"]


def _mode_warnings(scripts: Sequence[Script]) -> list[str]:
    paths = [
        each.path
        for each in scripts
        if each.kind == "program"
        and not os.path.isabs(each.path)
        and os.path.isfile(each.path)
        and not os.stat(each.path).st_mode & 0o111
    ]
    if not paths:
        return []
    return [
        f"the command runs {some_of(paths)}, which is not executable.\n"
        f"Put its interpreter before it, or run: chmod +x {paths[0]}"
    ]


def _program_warnings(programs: Sequence[str], search_path: Sequence[str]) -> list[str]:
    if not (missing := [name for name in programs if not _is_on_path(name, search_path)]):
        return []
    advice = "Check its name, or activate the environment that has it."
    if os.path.isfile(missing[0]):
        advice = f"For the file in this folder, write ./{missing[0]}, or name its interpreter."
    elif " " in missing[0]:
        advice = "To run a whole line with the shell, add --shell."
    return [f"the command runs {some_of(missing)}, which is not on PATH.\n{advice}"]


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder or ".")
    except OSError:
        return []
