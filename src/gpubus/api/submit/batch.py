"""Turns commands and their options into a batch of job specs.

Everything is checked here, before the cluster is contacted. So a mistake in the last command of a
sweep queues none of its jobs. send.py then submits the batch.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from gpubus.api.job_scripts import source_of
from gpubus.api.observer import Observer
from gpubus.api.submit import placeholders, specs, values
from gpubus.api.submit.env import (
    File,
    as_environment,
    given_variables,
    list_env_files,
    read_variables,
    variable_warnings,
)
from gpubus.api.submit.inheritance import submitter_environment
from gpubus.api.submit.options import KEYWORDS, OPTIONS, JobOptions
from gpubus.api.submit.port_warnings import port_warnings
from gpubus.api.submit.project import find_project, find_repository, read_project, with_defaults
from gpubus.api.submit.script_warnings import check_scripts, sample_of
from gpubus.api.submit.specs import Command
from gpubus.home.machine import shell_words
from gpubus.messages.limits import (
    MAX_SWEEP_JOBS,
    bytes_besides_the_command,
    fault_in_command,
    fault_in_files,
    text_bytes,
)
from gpubus.messages.specs import Git, JobSpec, Parameters, pack_env
from gpubus.model.errors import InputError
from gpubus.model.job_scripts import FOLDER_VARIABLE, NOTICE, NOTIFY_VARIABLE

if TYPE_CHECKING:
    from gpubus.api.submit.git_state import GitQuery
    from gpubus.api.submit.templates import Point
    from gpubus.api.submit.varying import VaryingOptions

Array = str | Iterable[int]
Grid = Mapping[str, object]  # Each key's values: a list, or text with commas.
Files = Literal["in_place", "snapshot", "either"]  # With "either", the scheduler chooses.
_FILE_OPTIONS = ("root", "inputs", "data", "outputs", "checkpoint", "checkpoint_every")


class Batch(NamedTuple):
    """Jobs that share their options, checked and ready for `send`.

    The specs have what a job needs to run in place, and also its root, inputs, data sets and
    patterns. `send` completes them for the way in which the jobs will run.
    """

    specs: list[JobSpec]
    given: dict[bytes, bytes]  # The variables that go with the jobs to any machine.
    files: Files
    include: Sequence[str]  # The patterns of the ignored files that a snapshot also takes.
    # Of those, the ones that the submitter gave. A project's may be meant for its other folders.
    must_match: Sequence[str]
    is_sweep: bool = False
    runs_our_python: bool = False  # In a snapshot, the host's `python` stands in for the program.
    env_files: Sequence[File] = ()  # The files that `given` was read from. They may hold secrets.
    warnings: Sequence[str] = ()  # Likely mistakes, which the submitter is told of before sending.
    in_place_warnings: Sequence[str] = ()  # These hold only if the jobs run in place.
    snapshot_needs: Sequence[str] = ()  # The scripts that a snapshot must have for the jobs to run.
    git: "GitQuery | None" = None  # In a repository, the question that git is answering meanwhile.
    fetch: bool = True  # Whether the project lets `run` fetch the outputs.

    def environment(self) -> dict[bytes, bytes]:
        """Return all that a job gets where it keeps its submitter's environment."""
        return {**submitter_environment(), **self.given}

    def git_state(self, observer: Observer) -> Git | None:
        """Return the state of the jobs' repository, and wait for git if it is not done yet."""
        return self.git.state(observer) if self.git else None


def describe_job(
    command: Command, options: JobOptions, array: Array | None = None, grid: Grid | None = None
) -> Batch:
    """Return a batch of one job, or of one for each of the grid's combinations and each index."""
    if array is None and grid is None:
        if options.get("max_parallel") is not None:
            raise InputError(
                "--max-parallel limits a sweep, and this is one job.\n"
                "Add --array, --grid or --each-line, or leave it out."
            )
        batch = describe_jobs([command], options)
        # A project's default for max_parallel does not make a sweep of one job.
        return batch._replace(specs=[batch.specs[0]._replace(max_parallel=0)], is_sweep=False)
    return _describe_sweep(command, options, array, grid)


def _describe_sweep(
    command: Command, options: JobOptions, array: Array | None, grid: Grid | None
) -> Batch:
    """Return a job for each combination and index. The index changes fastest, then the last key."""
    from gpubus.api.submit.sweeps import array_indexes, padded_digits
    from gpubus.api.submit.templates import Point, Template, as_text, combinations

    indexes: Sequence[int | None] = [None] if array is None else array_indexes(array)
    digits_by_index = padded_digits(array)
    values_by_key = _values_of(grid, len(indexes))
    names = [*values_by_key] if array is None else ["index", *values_by_key]
    builder = _BatchBuilder(options, names)
    placeholders.refuse_in_variables(options.get("env") or {}, names)
    words = builder.words_of(command)
    grid_warnings = builder.grid_warnings(values_by_key, words) if values_by_key else []
    templates = [Template(as_text(word), names, is_shell_line=builder.is_shell) for word in words]
    varying = [(position, each) for position, each in enumerate(templates) if each.varies]
    own_words = list(words)
    for chosen, parameters in combinations(values_by_key):
        for index in indexes:
            point = Point(index, 1 if index is None else digits_by_index.get(index, 1), chosen)
            for position, template in varying:
                own_words[position] = template.fill_bytes(point)
            builder.add(tuple(own_words), words, point, parameters)
    batch = builder.finish(is_sweep=True, array_command=None if array is None else words)
    return batch._replace(warnings=[*grid_warnings, *batch.warnings])


def _values_of(grid: Grid | None, jobs_for_each: int) -> dict[str, list[str]]:
    if grid is None:
        return {}
    from gpubus.api.submit.grids import read_grid

    return read_grid(grid, jobs_for_each)


def describe_job_script(
    script: str, command: Command, variables: Mapping[str, str], options: JobOptions
) -> Batch:
    """Return a batch of one job that has one of api/job_scripts/ in its environment."""
    values.VARIABLES.read(options.get("env"), "env")
    env = {**(options.get("env") or {}), **variables, script: source_of(script)}
    return describe_job(command, {**options, "env": env, "shell": False})


def with_any_python(spec: JobSpec) -> JobSpec:
    """Return the spec with the `python` on the job's own PATH as its program."""
    return spec._replace(argv=(b"python", *spec.argv[1:]))


def describe_lines(path: str, options: JobOptions, grid: Grid | None = None) -> Batch:
    """Return a sweep with a job for each shell command in the file, and each grid combination."""
    from gpubus.api.submit.sweeps import read_commands
    from gpubus.api.submit.templates import Point, Template, as_text, combinations

    commands = read_commands(path)
    lines = tuple(line for _, line in commands)
    values_by_key = _values_of(grid, len(commands))
    keys = list(values_by_key)
    builder = _BatchBuilder({**options, "shell": True}, ["index", *keys])
    placeholders.refuse_in_variables(options.get("env") or {}, keys)
    grid_warnings = builder.grid_warnings(values_by_key, lines) if keys else []
    templates = [Template(as_text(line), keys, is_shell_line=True) for line in lines if keys]
    for chosen, parameters in combinations(values_by_key):
        for index, (where, line) in enumerate(commands, 1):
            point = Point(array_index=index, values=chosen)
            try:
                filled = templates[index - 1].fill_bytes(point) if keys else line
                builder.add((filled,), lines[:1], point, parameters)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
    batch = builder.finish(is_sweep=True)
    return batch._replace(warnings=[*grid_warnings, *batch.warnings])


def describe_jobs(commands: Iterable[Command], options: JobOptions) -> Batch:
    """Return a batch with a job for each command. With `max_parallel`, the jobs are a sweep."""
    builder = _BatchBuilder(options)
    is_sweep = builder.common.max_parallel > 0
    first_words = None
    for command in commands:
        words = builder.words_of(command)
        first_words = first_words or words
        builder.add(words, first_words if is_sweep else words)
        if is_sweep and len(builder.batch.specs) > MAX_SWEEP_JOBS:
            raise InputError(f"a sweep has {MAX_SWEEP_JOBS:,} jobs at most.\nSubmit it in parts.")
    return builder.finish(is_sweep=is_sweep)


class _BatchBuilder:
    """Builds a batch a job at a time. The options are checked once, since a sweep may be huge."""

    def __init__(self, options: JobOptions, names: Sequence[str] = ()) -> None:
        """`names` are the placeholders: a grid's keys, and "index" if the jobs have one."""
        refuse_unknown_keywords(options)
        folder = os.fsdecode(specs.working_folder())
        workspace = _workspace_around(folder)
        git = None if workspace else ask_git(folder)
        self._keys = [name for name in names if name != "index"]
        must_match = values.list_paths(options.get("include"), "include")
        options = given = _with_implied_snapshot(options)
        placeholders.refuse_placeholders(options, self._keys)
        variables = read_variables(options.get("env_file"), options.get("env"))
        env_files = list_env_files(options.get("env_file"))
        fetch = True
        warnings = []
        project = find_project(folder)
        # What lies above a snapshot job's folder is its host's.
        if project and (workspace is None or project.startswith(f"{workspace}/")):
            defaults, of_project = read_project(project)
            if workspace:
                from gpubus.api.submit.children import without_inherited

                defaults, of_project = without_inherited(defaults, of_project)
            fetch = defaults.pop("fetch", True)
            variables = of_project | variables
            env_files += list_env_files(defaults.get("env_file"))
            options = with_defaults(options, defaults)
            if defaults.get("data") and options.get("data") is None:
                warnings = _missing_data_warnings(defaults["data"])
        if workspace:
            from gpubus.api.submit.children import as_snapshot_of

            options = as_snapshot_of(workspace, given, options)
        self._options = options
        self._variables = variables
        self.batch = Batch(
            specs=[],
            given=as_environment(variables) | notice_variables(options),
            files=_files(options),
            include=values.list_paths(options.get("include"), "include"),
            must_match=must_match,
            env_files=env_files,
            git=git,
            fetch=fetch,
            warnings=warnings,
        )
        self.common = _common_spec(options)
        if self.common.image:
            from gpubus.api.submit import images

            self.common = images.with_image_placed(self.common)
            include = [*self.batch.include, *images.include_patterns(self.common)]
            self.batch = self.batch._replace(include=include)
        self._env = self.batch.environment()
        self._other_bytes = bytes_besides_the_command(self.common, pack_env(self._env))
        self._varying: VaryingOptions | None = None
        if names:
            from gpubus.api.submit import varying

            self._varying = varying.VaryingOptions(options, names)
        self._default_name = lru_cache(1)(specs.default_name)
        self.is_shell = bool(options.get("shell"))
        self._shell = shell_words() if self.is_shell else ()

    def words_of(self, command: Command) -> tuple[bytes, ...]:
        return specs.words_of(command, self.is_shell)

    def add(
        self,
        words: tuple[bytes, ...],
        named_after: tuple[bytes, ...],
        point: "Point | None" = None,
        parameters: Parameters = (),
    ) -> None:
        """Add one job. In an array, a grid or a file of commands, it has a `point`.

        A job without a name is named after the command `named_after`, so a sweep's jobs share one.
        """
        spec = self.common
        other_bytes = self._other_bytes
        if point and self._varying and self._varying.varies:
            spec = self._varying.fill(spec, point)
            other_bytes += text_bytes(spec) - text_bytes(self.common)
        argv = self._shell + words
        name = spec.name or self._default_name(named_after)
        if fault := fault_in_command(argv, name, other_bytes):
            raise InputError(fault)
        index = point.array_index if point else None
        self.batch.specs.append(
            spec._replace(argv=argv, name=name, array_index=index, parameters=parameters)
        )

    def grid_warnings(self, grid: dict[str, list[str]], words: tuple[bytes, ...]) -> list[str]:
        """Return the warnings about how the command and the options use the grid's keys."""
        from gpubus.api.submit.grids import usage_warnings
        from gpubus.api.submit.templates import as_text

        in_options = [text for _, text in placeholders.texts_where(self._options, "replaced")]
        text = "\n".join([*map(as_text, words), *in_options])
        pattern = placeholders.pattern_of(["index", *grid])
        used_keys = {match[1] for match in re.finditer(pattern, text)}
        return usage_warnings(grid, used_keys, re.sub(pattern, "", text))

    def finish(self, *, is_sweep: bool, array_command: tuple[bytes, ...] | None = None) -> Batch:
        """Return the batch with its warnings. `array_command` is an array's command as typed."""
        if not self.batch.specs:
            return self.batch._replace(is_sweep=is_sweep)
        sample = sample_of(self.batch.specs, is_array=array_command is not None)
        has_index = sample[0].array_index is not None
        if self.common.requirements_kind == "pixi":
            from gpubus.api.submit.pixi_jobs import checked_choice

            self.batch.given.update(checked_choice(sample, self._env))
        # The GPUBUS_ variables hold programs and calls of our own, where any text may occur.
        users_values = {
            name: variable.value
            for name, variable in self._variables.items()
            if not name.startswith("GPUBUS_")
        }
        warnings = variable_warnings(self._variables)
        warnings += placeholders.option_warnings(
            self._options, users_values, self._keys, has_index=has_index
        )
        if array_command is not None:
            warnings += placeholders.array_command_warnings(array_command)
        else:
            commands = (spec.argv for spec in sample)
            warnings += placeholders.other_command_warnings(commands, has_index=has_index)
        if self.common.ports:
            warnings += port_warnings(sample[0], len(self.batch.specs))
        findings = check_scripts(sample, self._env)
        return self.batch._replace(
            is_sweep=is_sweep,
            warnings=[*self.batch.warnings, *warnings, *findings.warnings],
            in_place_warnings=findings.in_place_warnings,
            snapshot_needs=findings.snapshot_needs,
        )


def _workspace_around(folder: str) -> str | None:
    if FOLDER_VARIABLE not in os.environ:
        return None
    from gpubus.api.submit.children import workspace_around

    return workspace_around(folder)


def ask_git(folder: str) -> "GitQuery | None":
    """Start to ask git about the folder's repository, if the folder is in one."""
    repository = find_repository(folder)
    if repository is None:
        return None
    from gpubus.api.submit import git_state

    return git_state.GitQuery(repository)


def _common_spec(options: JobOptions) -> JobSpec:
    spec = specs.common_spec(options)
    if all(options.get(name) is None for name in _FILE_OPTIONS):
        return spec
    from gpubus.api.submit.file_options import with_files, with_root

    spec = with_files(with_root(spec, options.get("root")), options)
    if fault := fault_in_files(spec):
        raise InputError(fault)
    return spec


def _missing_data_warnings(data: object) -> list[str]:
    """Warn of each of the project's data sets that a job in place will not find here."""
    return [
        f"a job in place gets no data set, and there is no {path} here.\n"
        f"For the {name} that .gpubus.toml names, leave out --in-place."
        for name, path in values.DATA_SETS.read(data, "data")
        if not os.path.exists(path)
    ]


def _with_implied_snapshot(options: JobOptions) -> JobOptions:
    """Return the given options, with `snapshot` set if one of them needs a snapshot."""
    given = cast(Mapping[str, Any], options)
    for name, value in given.items():
        if OPTIONS[name].implies_snapshot and value not in (None, [], ()):
            if options.get("in_place"):
                raise InputError(
                    f"--in-place takes no snapshot, and {OPTIONS[name].flag} needs one.\n"
                    "Leave out one of the two."
                )
            return {**options, "snapshot": True}
    return options


def refuse_unknown_keywords(options: JobOptions) -> None:
    unknown = options.keys() - KEYWORDS
    if not unknown:
        return
    from gpubus.home.tables import suggestion

    name = min(unknown)
    if name in OPTIONS:
        raise InputError(f"{name!r} is not taken here.\n{OPTIONS[name].instead_in_python}")
    raise InputError(f"{name!r} is not a job option.\n{suggestion(name, KEYWORDS)}")


def notice_variables(options: JobOptions) -> dict[bytes, bytes]:
    """Return the variables that carry `notify`'s target, and the script that tells it."""
    if options.get("notify") is None:
        return {}
    target = values.notify_target(options["notify"], "notify")
    if not target:
        return {}
    return given_variables(None, {NOTIFY_VARIABLE: target, NOTICE: source_of(NOTICE)})


def _files(options: JobOptions) -> Files:
    if options.get("in_place") and options.get("snapshot"):
        raise InputError(
            "--in-place takes no snapshot, so it goes with neither --snapshot nor --include."
        )
    if options.get("in_place") and options.get("data"):
        raise InputError(
            ".gpubus.toml has `in_place`, which takes no snapshot, and `data`, which needs one.\n"
            "Leave out one of the two."
        )
    if options.get("in_place"):
        return "in_place"
    return "snapshot" if options.get("snapshot") or options.get("data") else "either"
