"""Decides whether a command can be forked from a warm template, and from which template."""

import os
import re
import shutil
import sys
from typing import NamedTuple

from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch import threads

# These variables are read once, while Python starts or torch is imported. Jobs that differ in one
# of them need separate templates. A template is given no other variable.
_READ_AT_IMPORT = re.compile(
    rb"(PYTHON|PYENV_|LD_|LC_|TORCH|PYTORCH|ATEN_|CUDA_|CUDNN_|CUBLAS|NCCL_|NVIDIA_|TRITON_|OMP_"
    rb"|GOMP_|KMP_|MKL|ONEDNN_|DNNL_|OPENBLAS_|GOTO_|NPY_|NUMPY_|SYMPY_|MPMATH_|MALLOC_|GLIBC_).*"
    rb"|PATH|HOME|USER|LOGNAME|LANG|LANGUAGE|TZ|TMPDIR|TEMP|TMP|VIRTUAL_ENV|CONDA_PREFIX"
)
_READ_BY_CUDA_LATER = (b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER")
# A template is not confined, since its forks are keepers. So the template of a confined job may
# get only variables that cannot make it load that user's code. Those of the second pattern matter
# only once the job runs, and are set then.
_LOADS_NO_CODE = re.compile(
    rb"PYTHON(UNBUFFERED|DONTWRITEBYTECODE|HASHSEED|UTF8|FAULTHANDLER)|.*_(NUM|MAX)_THREADS"
    rb"|PYTORCH_(CUDA_)?ALLOC_CONF|CUDA_LAUNCH_BLOCKING|CUBLAS_WORKSPACE_CONFIG"
    rb"|USER|LOGNAME|LANG|LANGUAGE|LC_.*"
)
_CAN_BE_SET_LATER = re.compile(
    rb"PATH|TZ|VIRTUAL_ENV|CONDA_PREFIX|PYENV_.*|NCCL_.*|NVIDIA_.*|CUDA_(HOME|PATH|VERSION)"
)


class Recipe(NamedTuple):
    """How to start a template. Jobs with equal recipes share one."""

    python: bytes
    cwd: bytes
    env: tuple[tuple[bytes, bytes], ...]
    options: tuple[str, ...] = ()  # For the interpreter.

    def without_own_variables(self, launch: LaunchSpec) -> LaunchSpec:
        """Return the launch without the variables that the template was started with.

        A wrapper around Python may have changed those, and the job must see them as the wrapper
        left them.
        """
        same = {name for name, value in self.env if launch.env.get(name) == value}
        given = same.difference(threads.VARIABLES if launch.threads else ())
        return launch._replace(env={k: v for k, v in launch.env.items() if k not in given})


class MustStartCold(Exception):
    """A fork would change this job's meaning. The message says how."""


def warm_launch(launch: LaunchSpec) -> LaunchSpec:
    """Return the launch with its argv as a warm keeper takes it: python, then SCRIPT, -m or -c."""
    program, *arguments = launch.argv
    if not re.fullmatch(rb"python[0-9.]*", os.path.basename(program)):
        raise MustStartCold("only a python command can start warm")
    env = launch.env
    if arguments[:1] == [b"-u"]:
        arguments = arguments[1:]
        env = {**env, b"PYTHONUNBUFFERED": b"1"}
    runs_code = len(arguments) > 1 and arguments[0] in (b"-m", b"-c")
    if not runs_code and (not arguments or arguments[0].startswith(b"-")):
        raise MustStartCold(
            "a warm start takes a script, -m or -c, and no interpreter option but -u"
        )
    return launch._replace(argv=[program, *arguments], env=env)


def recipe_for(launch: LaunchSpec) -> Recipe:
    """Return the recipe of the template that can fork this job.

    Default thread counts are set after the fork, so that jobs of any size share a template.
    """
    one_thread = dict.fromkeys(threads.VARIABLES if launch.threads else (), b"1")
    found = recipe(launch.argv[0], _without_its_own_folders(launch) | one_thread, launch.cwd)
    return _without_the_users_code(found) if launch.rules else found


def _without_its_own_folders(launch: LaunchSpec) -> dict[bytes, bytes]:
    """Return the variables with the shared environment in the place of the job's own.

    A job's own environment is in its lease's folder, so no other job could use a template of it.
    """
    env = dict(launch.env)
    if launch.own_environment and launch.shared_environment:
        own, shared = os.fsencode(launch.own_environment), os.fsencode(launch.shared_environment)
        for name in env.keys() & (b"PATH", b"VIRTUAL_ENV"):
            env[name] = env[name].replace(own, shared)
        if env.get(b"PYTHONUSERBASE") == own:
            env[b"PYTHONUSERBASE"] = os.fsencode(os.devnull)
    if b"PATH" in env:
        inside = os.fsencode(launch.folder) + b"/"
        folders = env[b"PATH"].split(b":")
        env[b"PATH"] = b":".join(each for each in folders if not each.startswith(inside))
    return env


def _without_the_users_code(found: Recipe) -> Recipe:
    """Return the recipe for a confined job, whose template must run no code of its owner's.

    The job's private HOME and TMPDIR stay in the recipe, so no two users share a template.
    """
    folder = os.path.dirname(found.python)
    own_folder = os.path.dirname(os.fsencode(sys.executable))
    if folder not in (own_folder, b"/usr/bin", b"/usr/local/bin") or found.cwd != b"/":
        raise MustStartCold("it is confined, and its Python is not its host's own")
    env = {name: value for name, value in found.env if not _CAN_BE_SET_LATER.fullmatch(name)}
    for name, value in env.items():
        is_harmless = _LOADS_NO_CODE.fullmatch(name) and b"/" not in value
        if not (is_harmless or name in (b"HOME", b"TMPDIR") or value == os.environb.get(name)):
            raise MustStartCold(f"it is confined, and sets {name.decode(errors='replace')[:100]}")
    if os.path.lexists(env[b"HOME"] + b"/.local/lib"):
        raise MustStartCold("it is confined, and has packages of its own in ~/.local")
    return found._replace(env=tuple(env.items()), options=("-s",))  # -s leaves out ~/.local.


def recipe(program: bytes, env: dict[bytes, bytes], cwd: bytes) -> Recipe:
    """Return the recipe of a template that starts as `program` would, with `env` and in `cwd`."""
    python = _resolve(program, env, cwd)
    read_at_import = {k: v for k, v in env.items() if _READ_AT_IMPORT.fullmatch(k)}
    for key in _READ_BY_CUDA_LATER:
        read_at_import.pop(key, None)
    python_paths = (
        read_at_import[b"PYTHONPATH"].split(b":") if read_at_import.get(b"PYTHONPATH") else []
    )
    try:
        with open(python, "rb") as file:
            is_shim = file.read(2) == b"#!"  # Such as pyenv's, which picks a Python by folder.
    except OSError as error:
        raise MustStartCold(f"its interpreter cannot be read: {error.strerror}") from None
    folder_matters = (
        is_shim
        or not all(map(os.path.isabs, python_paths))
        or b"TORCH_COMPILE_DEBUG" in read_at_import
    )
    return Recipe(python, cwd if folder_matters else b"/", tuple(sorted(read_at_import.items())))


def _resolve(program: bytes, env: dict[bytes, bytes], cwd: bytes) -> bytes:
    """Return the file that running `program` would start."""
    if b"/" in program:
        found = shutil.which(os.path.join(cwd, program))
    else:
        folders = env.get(b"PATH", os.fsencode(os.defpath)).split(b":")
        path = b":".join(os.path.join(cwd, folder) for folder in folders)
        found = shutil.which(program, path=path)  # type: ignore[call-overload]
    if not found:
        raise MustStartCold("its interpreter was not found")
    return bytes(found)
