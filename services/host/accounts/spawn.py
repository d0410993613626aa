"""How a root host starts the runner of another account."""

import os
import pwd
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

from gpubus.model.errors import GpubusError
from gpubus.services.host import keeper
from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.workshop.start_faults import HostFault

RUNNER_COMMAND = (sys.executable, "-P", "-m", "gpubus.services.host.accounts.spawned")


def spawn_runner(
    name: str, accounts_folder: Path, children: ChildProcesses, log: Path
) -> socket.socket:
    """Start a runner under the account with that name, and return the socket to it.

    `accounts_folder` is root's, and holds each account's private folder.
    """
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        raise GpubusError(
            f"its host has no account named {name}: the admin can add it, or invite its owner "
            "again with another --account"
        ) from None
    if account.pw_uid == 0:
        raise GpubusError(f"the account {name} is root by another name")
    folder = _make_folder(accounts_folder, account)
    boot_script = _publish_keeper(accounts_folder)
    wanted = ("LD_LIBRARY_PATH", "PYTHONPATH", "LANG", "LC_ALL", "LC_CTYPE")
    ours, theirs = socket.socketpair()
    with theirs, log.open("ab") as stderr:
        runner = subprocess.Popen(
            [*RUNNER_COMMAND, name, folder, boot_script],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            env={key: os.environ[key] for key in wanted if key in os.environ},
            cwd="/",
            start_new_session=True,
        )
    children.add(runner)
    return ours


def _publish_keeper(accounts_folder: Path) -> Path:
    """Copy the keeper's code to where every account can read it, and return its boot script.

    A warm job's own interpreter reads that code, and gpubus may be in root's private home.
    """
    package = Path(keeper.__file__).parent
    # The boot script is copied last, so it shows that the copy is whole.
    sources = sorted(package.rglob("*.py"), key=lambda source: source.name == "boot.py")
    code = accounts_folder / f"keeper-{max(source.stat().st_mtime_ns for source in sources)}"
    if not (code / "boot.py").exists():
        code.mkdir(exist_ok=True)
        for source in sources:
            copy = code / source.relative_to(package)
            copy.parent.mkdir(exist_ok=True)
            copy.parent.chmod(0o755)
            shutil.copyfile(source, copy).chmod(0o644)
    return code / "boot.py"


def _make_folder(accounts_folder: Path, account: pwd.struct_passwd) -> Path:
    """Make the account's private folder, and check that the folders above it are safe to use."""
    for shared in reversed([accounts_folder, *accounts_folder.resolve().parents]):
        if not shared.exists():
            shared.mkdir()
            shared.chmod(0o711)
        status = shared.stat()
        must_be_roots = shared in (accounts_folder, accounts_folder.parent)
        if not status.st_mode & stat.S_IXOTH or (must_be_roots and status.st_uid != 0):
            raise HostFault(
                f"its host's accounts_dir must be root's, and open to all to pass through: "
                f"{shared} is not"
            )
    folder = accounts_folder / account.pw_name
    folder.mkdir(mode=0o700, exist_ok=True)
    os.chown(folder, account.pw_uid, account.pw_gid)
    return folder
