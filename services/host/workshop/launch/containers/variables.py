"""Which variables a job has in its container.

Those that were given with `--env`, and gpubus's own, are set exactly. The rest of the job's
environment comes from its submitter's shell or its account's login, and so describes another
system than the image. Such a variable is left out if it locates software, and otherwise set only
if the image has no value for it.
"""

import os
import re
import shlex
from collections.abc import Collection

from gpubus.model.job_variables import CODE_PATHS, SEARCH_PATHS, Environment, without_additions

_ALWAYS_SET = re.compile(rb"GPUBUS_.*|CUDA_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|HOME|USER|LOGNAME")
_OF_THE_HOSTS_SYSTEM = re.compile(
    rb"LD_.*|_?CONDA.*|_CE_.*|_?MAMBA_.*|PIXI_.*|PYENV_.*|VIRTUAL_ENV.*|UV_PYTHON.*"
    rb"|PYTHON(HOME|STARTUP|USERBASE)|(CUDA|CUDNN|NCCL|JAVA|MPI)_(HOME|PATH|ROOT)|NVIDIA_.*"
    rb"|CC|CXX|FC|C(XX|PP)?FLAGS|LDFLAGS|CMAKE_PREFIX_PATH|PKG_CONFIG_PATH|C(PLUS)?_INCLUDE_PATH"
    rb"|MANPATH|INFOPATH|MODULE.*|LMOD_.*|_ModuleTable.*|LOADEDMODULES|_LMFILES_"
    rb"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|LANG|LANGUAGE|LC_.*|LOCPATH"
    rb"|XDG_(RUNTIME_DIR|DATA_DIRS|CONFIG_DIRS)|DBUS_.*|(APPTAINER|SINGULARITY).*"
    rb"|SHELL|SHELLOPTS|BASHOPTS|SHLVL|ENV|PS1|PROMPT_COMMAND|PWD|OLDPWD|_"
)
_SHELL_NAME = re.compile(rb"[A-Za-z_][A-Za-z0-9_]*")
# Apptainer puts the GPU driver's libraries there, and a job's own search path must not lose them.
_DRIVERS_LIBRARIES = """\
[ ! -d /.singularity.d/libs ] || case :$LD_LIBRARY_PATH: in
  *:/.singularity.d/libs:*) ;;
  *) export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs" ;;
esac
"""


def variables_script(env: Environment, given_names: Collection[bytes]) -> str:
    """Return the shell script that sets the job's variables, over those of its image.

    A shell cannot set a name such as `a.b`. For those, the script puts `env` before the command
    that it finds in its arguments.
    """
    own = without_additions(env)
    # The packages in HOME's `.local` were built for the host's Python.
    lines = [_default(b"PYTHONNOUSERSITE", b"1")]
    for name, value in env.items():
        is_added = own.get(name) != value
        if not _SHELL_NAME.fullmatch(name):
            if name in given_names:
                lines.append(f'set -- env -- {_quoted(name + b"=" + value)} "$@"')
        elif name in given_names or _ALWAYS_SET.fullmatch(name):
            lines.append(_export(name, value))
        elif is_added and name in SEARCH_PATHS:
            added = value.removesuffix(b":" + own[name]) if name in own else value
            lines.append(_export(name, added) + f'"${{{name.decode()}:+:${name.decode()}}}"')
        elif is_added:
            lines.append(_export(name, value))
        elif name not in CODE_PATHS and not _OF_THE_HOSTS_SYSTEM.fullmatch(name):
            lines.append(_default(name, value))
    return "\n".join([*lines, _DRIVERS_LIBRARIES])


def shell_names(env: Environment) -> list[str]:
    """Return those of the variables' names that a shell can spell."""
    return [name.decode() for name in env if _SHELL_NAME.fullmatch(name)]


def _export(name: bytes, value: bytes) -> str:
    # With `command`, a name that the shell keeps read-only, such as UID, does not end the script.
    return f"command export {name.decode()}={_quoted(value)}"


def _default(name: bytes, value: bytes) -> str:
    return f'[ "${{{name.decode()}+set}}" ] || {_export(name, value)}'


def _quoted(word: bytes) -> str:
    return shlex.quote(os.fsdecode(word))
