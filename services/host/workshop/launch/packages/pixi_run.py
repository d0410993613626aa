"""Gives a job a `pixi` command whose `pixi run` uses the environment that gpubus has built.

The real pixi would install the environment again, into the job's folder. So the job's command
sends it to a small workspace of the job's own. That workspace has the tasks, each set to run in
the job's folder, and no packages. The job is already activated, and the tasks inherit that.
"""

import os
from pathlib import Path
from typing import Any

import tomli_w

from gpubus.home.requirements.pixi_files import CONFIG, DEFAULT, PixiEnvironment, Workspace
from gpubus.services.host.workshop.launch.packages.conda_prefix import PLATFORM
from gpubus.services.host.workshop.launch.packages.installer import shell_line

OWN_SETTINGS = {"detached-environments": False}  # Whatever the account's own settings say.

# pixi's cache of results would not outlast the job, and a clean environment would lack the GPUs.
_LEFT_OUT_OF_TASKS = ("inputs", "outputs", "clean-env", "default-environment")
_COMMAND = """\
#!/bin/sh
case $1 in
  run | r | shell | s | shell-hook) action=$1; shift ;;
  install | i) echo "gpubus: the job's pixi environment is already installed" >&2; exit 0 ;;
  *) exec {pixi} "$@" ;;
esac
environment={name}
while :; do
  case $1 in
    --frozen | --locked | --as-is | --no-install) shift ;;
    --environment=* | --manifest-path=*)
      option=$1; shift; set -- "${{option%%=*}}" "${{option#*=}}" "$@" ;;
    -e | --environment) environment=$2; shift 2 ;;
    -m | --manifest-path)
      [ "$2" -ef {manifest} ] || [ "$2" -ef {root} ] || exec {pixi} "$action" "$@"
      shift 2 ;;
    *) break ;;
  esac
done
if [ "$environment" != {name} ]; then
  echo "gpubus: this job has the pixi environment "{name}", and not $environment." \\
    "Choose one with --env PIXI_ENVIRONMENT_NAME=$environment" >&2
  exit 1
fi
unset PIXI_FROZEN PIXI_LOCKED PIXI_NO_INSTALL PIXI_IN_SHELL
exec {pixi} "$action" --as-is --manifest-path {own_manifest} --environment {name} "$@"
"""


def write_command(
    folder: Path,
    *,
    pixi: str,
    workspace: Workspace,
    environment: PixiEnvironment,
    variables: dict[str, str],
) -> Path:
    """Write the command and its workspace in `folder`, and return the command's path.

    pixi would set the `variables` for the small workspace. They get these values instead.
    """
    name = environment.name
    tasks = {title: _task_in(workspace.root, task) for title, task in environment.tasks.items()}
    manifest = {
        "workspace": {"name": "job", "channels": [], "platforms": [PLATFORM]},
        "environments": {} if name == DEFAULT else {name: []},
        "activation": {"env": variables},
        "tasks": tasks,
    }
    (folder / ".pixi").mkdir(parents=True)
    (folder / CONFIG).write_text(tomli_w.dumps(OWN_SETTINGS), "utf-8")
    (folder / "pixi.toml").write_text(tomli_w.dumps(manifest), "utf-8", "surrogateescape")
    words: dict[str, str | Path] = {
        "pixi": pixi,
        "name": name,
        "manifest": workspace.path,
        "root": workspace.root,
        "own_manifest": folder / "pixi.toml",
    }
    script = _COMMAND.format(**{key: shell_line(word) for key, word in words.items()})
    command = folder / "bin/pixi"
    command.parent.mkdir()
    command.write_bytes(os.fsencode(script))
    command.chmod(0o700)
    return command


def _task_in(root: str, task: Any) -> Any:
    """Return a task that runs where it would in the workspace at `root`."""
    is_command = isinstance(task, str)
    if is_command or (isinstance(task, list) and all(isinstance(word, str) for word in task)):
        task = {"cmd": task}
    if not isinstance(task, dict) or "cmd" not in task:  # It only names other tasks.
        return task
    kept = {key: value for key, value in task.items() if key not in _LEFT_OUT_OF_TASKS}
    return kept | {"cwd": os.path.join(root, str(task.get("cwd", "")))}
