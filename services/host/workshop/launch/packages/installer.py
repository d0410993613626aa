"""What every build that calls uv has in common: its program, its cache and its settings."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from gpubus.home.requirements.pyprojects import Pyproject
from gpubus.home.requirements.record import ARCHIVES, BUILD_FILES, LocalProject
from gpubus.model.errors import InputError
from gpubus.services.host.workshop.launch.packages.builder import Request, digests_of
from gpubus.services.host.workshop.launch.packages.pip_settings import PipSettings
from gpubus.services.host.workshop.launch.packages.uv_program import uv_for

# The installers' own settings, and the variables that commonly steer the build of a source package.
_STEERS_INSTALL = re.compile(
    r"PIP_.*|UV_(?!RUN_).*|CC|CXX|C(XX|PP)?FLAGS|LDFLAGS|CMAKE_ARGS|CUDA_HOME|CUDA_PATH|FORCE_CUDA"
    r"|TORCH_CUDA_ARCH_LIST|DS_BUILD_.*|HOROVOD_.*|FLASH_ATTENTION_.*|SETUPTOOLS_SCM_.*"
)
PRETENDED_VERSION = "SETUPTOOLS_SCM_PRETEND_VERSION"
UNKNOWN_VERSION = "0+snapshot"
_FIND_BUNDLED_PIP = """\
import ensurepip, os, sysconfig
bundled = os.path.join(os.path.dirname(ensurepip.__file__), "_bundled")
print(bundled if os.path.isdir(bundled) else sysconfig.get_config_var("WHEEL_PKG_DIR"))"""


def shell_line(*words: str | Path) -> str:
    return shlex.join(map(str, words))


def setup_script(request: Request, variables: Mapping[str, str], unset: Iterable[str] = ()) -> str:
    """Return the commands after which `uv` is gpubus's, with the user's cache and these variables.

    The variables go through a private file. They may hold passwords, and a script is an argument
    of its shell, which any account can see.
    """
    variables = {
        **variables,
        "UV_CACHE_DIR": str(request.cache / "uv"),
        # With hard links, a job that wrote into a file would change the cache, and through it
        # every environment that has the same package.
        "UV_LINK_MODE": "copy",
        "UV_NO_PROGRESS": "1",
        "DIST_EXTRA_CONFIG": _setuptools_settings(request),
    }
    lines = [shell_line("unset", "UV_SYSTEM_PYTHON", "UV_NO_SYNC", "UV_PROJECT", *unset)]
    lines += [shell_line("export", f"{name}={value}") for name, value in variables.items()]
    file = request.write_scratch("settings.sh", lines)
    return f'. {shell_line(file)}\nuv() {{ {shell_line(uv_for(request.environments))} "$@"; }}\n'


def _setuptools_settings(request: Request) -> str:
    """Return a file that keeps setuptools from leaving a *.egg-info in a project's folder."""
    folder = request.scratch / "egg-info"
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["[egg_info]", f"egg_base = {folder}".replace("%", "%%")]
    return request.write_scratch("setuptools.cfg", lines)


def seed_script(python: str | Path, *, with_setuptools: bool) -> str:
    """Return the commands that give an environment the pip that comes with its Python.

    That needs no network. Some distributions leave that copy out, and then an index is asked.
    """
    install = shell_line("uv", "pip", "install", "--quiet", "--no-config", "--python", python)
    wheels = '"$bundled"/pip-*.whl'
    if with_setuptools:  # `python -m venv` installs it too, before Python 3.12.
        wheels = '$(cd "$bundled" && ls pip-*.whl setuptools-*.whl 2>/dev/null)'
    return f"""\
bundled=$({shell_line(python, "-I", "-c", _FIND_BUNDLED_PIP)} 2>/dev/null) &&
  (cd "$bundled" && UV_CONSTRAINT= UV_REQUIRE_HASHES=0 {install} --no-index {wheels}) ||
  {install} pip || echo "gpubus: the environment has no pip, since none could be found"
"""


def version_variables(request: Request, projects: Iterable[LocalProject]) -> dict[str, str]:
    """Return variables that give a version to the projects that would ask git for theirs.

    A snapshot has no repository to ask. Where a tool allows it, each variable names its project,
    since a dependency that is built from source must keep its own version.
    """
    if not request.snapshot_top or PRETENDED_VERSION in request.variables:
        return {}
    names = []
    for project in projects:
        with contextlib.suppress(InputError):  # It has no such file, or uv will say what is wrong.
            file = Pyproject(project.folder, request.cwd)
            names.append(f"{PRETENDED_VERSION}_FOR_{re.sub('[^a-z0-9]', '_', file.name).upper()}")
            if file.get(str, "tool", "hatch", "version", "source") == "vcs":
                names.append(PRETENDED_VERSION)
            if file.get(str, "tool", "pdm", "version", "source") == "scm":
                names.append("PDM_BUILD_SCM_VERSION")
            if file.has("tool", "uv-dynamic-versioning"):
                names.append("UV_DYNAMIC_VERSIONING_BYPASS")
    return {name: request.variables.get(name, UNKNOWN_VERSION) for name in names}


def setting_facts(
    request: Request, settings: PipSettings, link_folders: Iterable[str], names: Iterable[str] = ()
) -> Iterator[bytes]:
    """Yield the settings that decide what is installed. `names` are more variables that count."""
    named = [*settings.all_of("constraint"), *settings.all_of("requirement")]
    for name in ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_BUILD_CONSTRAINT", "UV_CONFIG_FILE"):
        named += request.variables.get(name, "").split()
    named += settings.all_of("build-constraint")
    yield from digests_of([*settings.files, *map(settings.path_in, named)])
    uv_links = filter(None, request.variables.get("UV_FIND_LINKS", "").split(","))
    for folder in (*link_folders, *settings.all_of("find-links"), *uv_links):
        yield from _archives_in(settings.path_in(folder.removeprefix("file://")))
    for name, value in sorted(request.variables.items()):
        if name in names or _STEERS_INSTALL.fullmatch(name):
            yield os.fsencode(f"{name}={value}")


def dependency_facts(projects: Sequence[LocalProject]) -> Iterator[bytes]:
    """Yield the files that say what the projects depend on. Their code is not among these."""
    for project in projects:
        folder = Path(project.folder)
        files = [folder / name for name in BUILD_FILES]
        for file in files[:]:
            with contextlib.suppress(OSError):  # One may take the list from a file that it names.
                names = re.findall(rb"[\w./-]+\.(?:txt|in)\b", file.read_bytes())
                files += [folder / os.fsdecode(name) for name in names]
        if (folder / "setup.py").exists():
            files += sorted([*folder.glob("*requirements*.txt"), *folder.glob("requirements/*")])
        yield from digests_of(map(str, files))


def _archives_in(folder: str) -> Iterator[bytes]:
    """Describe the packages in a `--find-links` folder, which may be too large to read."""
    with contextlib.suppress(OSError):
        for name in sorted(name for name in os.listdir(folder) if name.endswith(ARCHIVES)):
            status = os.stat(os.path.join(folder, name))
            yield os.fsencode(f"{name} {status.st_size} {status.st_mtime_ns}")
