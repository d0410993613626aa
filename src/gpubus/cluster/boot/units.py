"""The text of systemd units: those that `--at-boot` writes, and those in `deploy/`."""

from gpubus.cluster.boot.entry import Entry

_UNIT = """\
[Unit]
Description=gpubus, one job queue for a lab's GPUs
{needs}# It keeps trying, since its address or its disks may come late in a boot.
StartLimitIntervalSec=0

[Service]
{account}ExecStart={command}
# Stop the supervisor alone. Running jobs go on under their keepers.
KillMode=process
# A job that runs out of memory must not take the services with it.
OOMPolicy=continue
# Let hosts give each job a cgroup. Before version 254, systemd ignores the second line, and hosts
# do without.
Delegate=memory
DelegateSubgroup=gpubus-services
TasksMax=infinity
# NCCL locks memory for its transfers. A user's unit gets as much as that user's manager has.
LimitMEMLOCK=infinity
# `gpubus down` is a clean exit. Exit code 2 is a mistake in gpubus.toml.
Restart=on-failure
RestartPreventExitStatus=2
RestartSec=5

[Install]
WantedBy={target}
"""
_NETWORK = "Wants=network-online.target\nAfter=network-online.target remote-fs.target\n"


def unit_text(command: str, *, system: bool, needs: str = "") -> str:
    """Return a unit that runs `command`. `needs` has further lines for its [Unit] section."""
    return _UNIT.format(
        needs=_NETWORK + needs if system else needs,
        account="User=root\n" if system else "",  # Without it, systemd sets no HOME.
        command=command,
        target="multi-user.target" if system else "default.target",
    )


def unit_of(entry: Entry) -> str:
    # The condition keeps it from starting on another machine that mounts the same user units.
    needs = f"ConditionPathExists={str(entry.script).replace('%', '%%')}\n"
    if entry.way == "system":
        needs += f"RequiresMountsFor={_quoted(entry.state)}\n"
    command = f"/bin/sh {_quoted(str(entry.script)).replace('$', '$$')}"
    return unit_text(command, system=entry.way == "system", needs=needs)


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
