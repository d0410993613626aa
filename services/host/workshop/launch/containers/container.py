"""Turns a job's launch into one that runs the job in its container.

The keeper starts a shell on the host, which becomes the runtime. The runtime runs `start` in the
container, which sets the job's variables and becomes a shell that runs the job's setup line,
writes its report, and becomes the job's command. `folders.py` lists these files.
"""

import os
import shlex
from collections.abc import Sequence

from gpubus.home.machine import shell_words
from gpubus.messages.hosts import Gpu
from gpubus.messages.specs import JobSpec
from gpubus.model.job_variables import CODE_PATHS
from gpubus.model.software import APPTAINER
from gpubus.services.host import podman_gpus
from gpubus.services.host.container_runtimes import SYSTEM_PATH, path_for
from gpubus.services.host.keeper.protocol import TOKEN_VARIABLE, LaunchSpec
from gpubus.services.host.keeper.termination import CONTAINER_MARK
from gpubus.services.host.workshop.launch.containers import folders, runtimes, variables
from gpubus.services.host.workshop.launch.containers.images import CachedImage
from gpubus.services.host.workshop.launch.containers.mounts import Bind
from gpubus.services.host.workshop.launch.environments import fill_script, setup_script

WHY_NOT_CONFINED = (
    "it would be confined on {host}, and a container cannot start in a confined job. Its owner "
    "needs a runner there (`gpubus join` on that machine), or an account on a root host"
)

_ON_THE_HOST = """\
echo "its container could not start" >{failure}
exec env -i PATH={path} HOME="$HOME" {token}="${token}" "$@"
"""
_CHOOSE_A_SHELL = "gpubus_shell=/bin/bash; [ -x /bin/bash ] || gpubus_shell=/bin/sh\n"
_START = """\
unset TERM LANG
[ ! -f /.gpubus-image-variables ] || . /.gpubus-image-variables
. {inside}/variables
umask {umask}
cd {cwd} || exit 126
: >{failure}
exec "$@"
"""
_BEFORE_THE_COMMAND = """\
command -v -- "$1" >/dev/null || echo "command not found in its image: $1" >{failure}
(umask 77; export -p >{inside}/report)
echo $$ >{inside}/pid
exec "$@"
"""
# The variables that are left after this are those that the caller has added to the job's.
_ENTER = """\
until [ -s {folder}/pid ]; do sleep 0.1; done
read -r gpubus_pid <{folder}/pid
gpubus_nsenter=$(command -v nsenter) || {{ echo "gpubus: its host has no nsenter" >&2; exit 126; }}
gpubus_kept=" TERM $GPUBUS_EXEC_KEEP "
for gpubus_name in {names}; do
  case $gpubus_kept in *" $gpubus_name "*) ;; *) unset "$gpubus_name" ;; esac
done
exec "$gpubus_nsenter" --target "$gpubus_pid" {user} --mount --root /bin/sh {inside}/join "$@"
"""
_JOIN = """\
exec "$gpubus_shell" -c '
  gpubus_added=$(export -p)
  . {inside}/report 2>/dev/null
  gpubus_folder=$PWD
  eval "$gpubus_added" 2>/dev/null
  cd "$gpubus_folder"
  exec "$@"' gpubus "$@"
"""


def in_container(
    launch: LaunchSpec,
    spec: JobSpec,
    image: CachedImage,
    binds: Sequence[Bind],
    real_gpus: Sequence[Gpu],
    *,
    first: str,
) -> LaunchSpec:
    """Return the launch in its container. `first` is a script that the host runs beforehand.

    The launch is not complete until `with_variables_inside` has had it.
    """
    folder = folders.make_container_folder(launch.folder)
    binds = [*binds, Bind(folder, CONTAINER_MARK)]
    if image.runtime == APPTAINER:
        command = runtimes.apptainer_command(image, folder, binds, real_gpus)
    else:
        command = runtimes.podman_command(image, folder, binds, real_gpus)
        visible = podman_gpus.visible_inside(real_gpus).encode()
        launch = launch._replace(env=launch.env | {b"CUDA_VISIBLE_DEVICES": visible})
    setup = setup_script(launch, spec.setup) if spec.setup else ""
    script = setup + fill_script(_BEFORE_THE_COMMAND, launch, inside=CONTAINER_MARK)
    arguments = _as_words([*shell_words(), os.fsencode(script), b"gpubus", *launch.argv])
    start = fill_script(
        _START, launch, inside=CONTAINER_MARK, umask=f"{launch.umask:o}", cwd=launch.cwd
    )
    _write(f"{folder}/start", f"{_CHOOSE_A_SHELL}set -- {arguments}\n{start}")
    _write(f"{folder}/join", _CHOOSE_A_SHELL + _JOIN.format(inside=CONTAINER_MARK))
    path = path_for(image.program)
    on_the_host = first + fill_script(_ON_THE_HOST, launch, path=path, token=TOKEN_VARIABLE)
    argv = ["/bin/sh", "-c", on_the_host, "gpubus", *command, "/bin/sh", f"{CONTAINER_MARK}/start"]
    return launch._replace(
        argv=list(map(os.fsencode, argv)),
        has_container=True,
        why_cold="it runs in a container" if spec.warm else None,
    )


def with_variables_inside(launch: LaunchSpec, spec: JobSpec) -> LaunchSpec:
    """Write the job's variables for its container. Return the launch with those for the host."""
    folder = folders.container_folder_in(launch.folder)
    _write(f"{folder}/variables", variables.variables_script(launch.env, spec.env_names))
    launch = for_the_host(launch)
    enter = _ENTER.format(
        folder=shlex.quote(folder),
        names=" ".join(variables.shell_names(launch.env)),
        user="" if os.getuid() == 0 else "--user --preserve-credentials",
        inside=CONTAINER_MARK,
    )
    _write(f"{folder}/enter", enter)
    return launch._replace(exec_prefix=["/bin/sh", f"{folder}/enter"])


def for_the_host(launch: LaunchSpec) -> LaunchSpec:
    """Return the launch of a container's job without the search paths that are for its image."""
    env = {name: value for name, value in launch.env.items() if name not in CODE_PATHS}
    return launch._replace(env=env | {b"PATH": SYSTEM_PATH.encode()}, has_container=True)


def _as_words(argv: Sequence[bytes]) -> str:
    """Return a command as a shell's words, with the image's shell in place of the host's."""
    words: list[str] = []
    for word, following in zip(argv, [*argv[1:], None], strict=True):
        runs_a_line = not words or (word == b"/bin/bash" and following == b"-c")
        words.append('"$gpubus_shell"' if runs_a_line else shlex.quote(os.fsdecode(word)))
    return " ".join(words)


def _write(path: str, script: str) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(script))
