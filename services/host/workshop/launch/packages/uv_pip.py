"""Installs the packages of a file in pip's format, with uv and with pip's settings.

uv is many times as fast as pip, and stricter. Every file that release 0.3 installed with pip must
still work. So pip gets its turn when uv fails, and goes first when a setting has no counterpart in
uv.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from gpubus.home.requirements.record import LocalProject, Requirements
from gpubus.services.host.workshop.job_scripts import WITHOUT_PROJECTS
from gpubus.services.host.workshop.launch.packages import installer
from gpubus.services.host.workshop.launch.packages.builder import Request, digests_of
from gpubus.services.host.workshop.launch.packages.installer import shell_line
from gpubus.services.host.workshop.launch.packages.pip_settings import (
    UV_INDEX_VARIABLES,
    PipSettings,
)

_PIP_TRIES = "gpubus: uv could not install these, so pip tries. It accepts some that uv refuses."
# A setup.py may import torch, and then it can only be read once the other lines are installed.
_WITH_PROJECTS = """\
dependencies() {{
  uv pip compile {resolve} --quiet --refresh --no-header --no-annotate "$@" >{resolved} &&
    {python} -I -S -c {without_projects} {folders} <{resolved} >{pins} &&
    {{ [ ! -s {pins} ] || uv pip install {common} --no-deps -r {pins} {also}; }}
}}
{all_at_once} || {{
  {has_a_second_way}
  echo "gpubus: installing the file's other lines first, and then what its folders depend on"
  also=
  {lines_alone}
  uv pip freeze --quiet --no-config --python {python} | sed '/==/!d; /^setuptools==/d' >{frozen}
  dependencies -c {frozen} {projects} || {{
    {has_a_setup_script}
    echo "gpubus: trying again, with the packages that are installed in view of setup.py"
    uv pip install {common} --quiet setuptools wheel
    dependencies --no-build-isolation -c {frozen} {projects}
  }}
}}
"""
# Only an install sees what is there already: `uv pip compile` would replace conda's own packages.
_OVER_INSTALLED = """\
missing() {{ uv pip install {resolve} --dry-run --refresh --color never -r {projects} "$@"; }}
missing 2>{resolved} || missing --no-build-isolation 2>>{resolved} || {{ cat {resolved}; exit 1; }}
sed -n 's/^ + //p' {resolved} | {python} -I -S -c {without_projects} {folders} >{pins}
[ ! -s {pins} ] || uv pip install {common} --no-deps -r {pins}
"""


class PipInstall:
    """Installs what `found` lists, and what its projects depend on, but not the projects.

    `cwd` is the folder from which the lines' paths lead, if it is not the job's own.
    """

    def __init__(self, request: Request, found: Requirements, cwd: str | None = None) -> None:
        self._request = request
        self._found = found
        self._cwd = cwd or request.cwd
        self._settings = PipSettings(request.variables, request.cwd, found.options)

    def facts(self) -> Iterator[bytes]:
        found = self._found
        yield from digests_of(found.files)
        yield from installer.dependency_facts(found.projects)
        yield from installer.setting_facts(self._request, self._settings, (), found.variables)

    def uv_script(self) -> str:
        """Return the commands after which `uv` has pip's settings, and `$uv_flags` those left."""
        settings = self._settings
        variables = settings.network_variables() | settings.index_variables()
        variables |= installer.version_variables(self._request, self._found.projects)
        variables["UV_NO_CONFIG"] = "1"  # A [tool.uv] in the job's folder is not about this file.
        if settings.is_on("pre"):
            variables["UV_PRERELEASE"] = "allow"
        if constraints := settings.all_of("build-constraint"):
            variables["UV_BUILD_CONSTRAINT"] = " ".join(map(settings.path_in, constraints))
        flags = ["--no-sources"]
        if settings.is_on("no-index"):
            flags.append("--no-index")
        if not settings.isolates_builds():
            flags.append("--no-build-isolation")
        overruled = UV_INDEX_VARIABLES if settings.last_of("index-url") else ()
        script = installer.setup_script(self._request, variables, overruled)
        return f"{script}{shell_line('export', 'uv_flags=' + ' '.join(flags))}\n"

    def script(self, python: str | Path) -> str:
        """Return the commands that install into this interpreter. They follow `uv_script`."""
        found = self._found
        settings = self._settings
        lines = self._request.write_scratch("requirements.txt", found.lines)
        included = [settings.path_in(each) for each in settings.all_of("requirement")]
        wanted = [lines, *included] if found.lines else included
        if not (found.lines or included or found.projects):
            return ""
        has_hashes = settings.is_on("require-hashes") or any(" --hash" in x for x in found.lines)
        by_uv = f"uv pip install {self._resolving_options(python)}"
        by_uv += "".join(f" -r {shell_line(file)}" for file in wanted)
        if has_hashes:
            by_uv += " --require-hashes"
        by_pip = self._pip_command(python)
        if only_for_pip := settings.only_for_pip():
            note = f"gpubus: installing with pip, since uv has no {', '.join(only_for_pip)}"
            lines_alone = f"{shell_line('echo', note)}; {by_pip}"
        else:
            lines_alone = f"{by_uv} || {{ {shell_line('echo', _PIP_TRIES)}; {by_pip}; }}"
        start = f"{shell_line('cd', self._cwd)}\n"
        if not found.projects:
            return f"{start}{lines_alone}\n"
        words = self._words_for_projects(python)
        all_at_once = f"also=1; dependencies {shell_line(*wanted)} {words['projects']}"
        has_a_setup_script = any(os.path.exists(f"{x.folder}/setup.py") for x in found.projects)
        has_a_second_way = has_a_setup_script or found.lines or only_for_pip
        return start + _WITH_PROJECTS.format(
            all_at_once="false" if only_for_pip else all_at_once,
            lines_alone=lines_alone if found.lines or included else ":",
            has_a_second_way="true" if has_a_second_way else "false",
            has_a_setup_script="true" if has_a_setup_script else "false",
            also="${also:+" + shell_line("-r", lines) + "}" if has_hashes else "",  # To check them.
            frozen=shell_line(self._request.scratch / "frozen.txt"),
            **words,
        )

    def script_over_installed(self, python: str | Path) -> str:
        """Do as `script` does, but keep each package that is installed and that suits."""
        found = self._found
        script = PipInstall(self._request, found._replace(projects=()), self._cwd).script(python)
        if found.projects:
            script += _OVER_INSTALLED.format(**self._words_for_projects(python))
        return script

    def _words_for_projects(self, python: str | Path) -> dict[str, str]:
        """Return the shell's words for a script that installs what the projects depend on."""
        request = self._request
        projects = self._found.projects
        return {
            "common": _common_options(python),
            "resolve": self._resolving_options(python),
            "python": shell_line(python),
            "without_projects": shell_line(WITHOUT_PROJECTS),
            "folders": shell_line(*(project.folder for project in projects)),
            "projects": shell_line(request.write_scratch("projects.txt", map(_line_for, projects))),
            "resolved": shell_line(request.scratch / "resolved.txt"),
            "pins": shell_line(request.scratch / "pins.txt"),
        }

    def _resolving_options(self, python: str | Path) -> str:
        return " ".join([_common_options(python), *self._choosing_flags()])

    def _choosing_flags(self) -> Iterator[str]:
        """Yield the flags that bear on which packages and which of their files uv takes."""
        settings = self._settings
        for name in ("no-binary", "only-binary"):
            for packages in settings.all_of(name):
                yield from (shell_line(f"--{name}={each}") for each in packages.split(","))
        if settings.is_on("no-deps"):
            yield "--no-deps"
        for file in (self._constraints_file(), *settings.all_of("constraint")):
            if file:
                yield shell_line("-c", settings.path_in(file))

    def _constraints_file(self) -> str:
        constraints = self._found.constraints
        return self._request.write_scratch("constraints.txt", constraints) if constraints else ""

    def _pip_command(self, python: str | Path) -> str:
        found = self._found
        lines = [shell_line(f"--{name}", *filter(None, [value])) for name, value in found.options]
        if constraints := self._constraints_file():
            lines.append(shell_line("-c", constraints))
        file = self._request.write_scratch("for-pip.txt", [*lines, *found.lines])
        words = ("install", "--no-input", "--disable-pip-version-check", "--no-compile", "-r", file)
        # pip gives every package that it builds the same folder for its *.egg-info.
        return "env -u DIST_EXTRA_CONFIG " + shell_line(python, "-m", "pip", *words)


def _common_options(python: str | Path) -> str:
    return f"--python {shell_line(python)} $uv_flags"


def _line_for(project: LocalProject) -> str:
    """Return the line of a requirements file that names the project by its URL."""
    line = Path(project.folder).as_uri()
    if project.extras:
        line += f"[{','.join(project.extras)}]"
    if project.marker:
        line += f" ; {project.marker}"
    return f"-e {line}" if project.is_editable else line
