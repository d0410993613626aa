"""The runner that a root host starts: `python -m ... ACCOUNT FOLDER BOOT_SCRIPT`.

Its standard input is the socket to the host. It loads all its code as root, and only then becomes
the account, which may have no way to read gpubus or its Python. For the same reason its keepers are
not new programs: a fork server, which is split off before asyncio starts, forks each of them.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401  # These would otherwise be imported too late.
import contextlib
import encodings.idna
import encodings.latin_1
import encodings.utf_8_sig
import encodings.utf_16  # noqa: F401
import os
import pwd
import socket
import sys
from pathlib import Path

import uvloop

from gpubus.home.files import locked
from gpubus.home.paths import make_private
from gpubus.services.host.accounts.runner_side import REPORT_EVERY_S, ServedHost
from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.keeper import cgroups
from gpubus.services.host.keeper.cold import Spawner
from gpubus.services.host.keeper.template import fork_keepers
from gpubus.services.host.workshop.files.data import download  # noqa: F401  # And so would this.
from gpubus.services.host.workshop.processes.keepers import KeeperPool


def main() -> None:
    name, folder, boot_script = sys.argv[1:]
    host_socket = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    account = pwd.getpwnam(name)
    cgroups.delegate_to_account(name, account.pw_uid)
    _become(account, Path(folder))
    make_private(Path(folder, "keepers"))
    ours, theirs = socket.socketpair()
    if (fork_server_pid := os.fork()) == 0:
        host_socket.close()
        ours.close()
        fork_keepers(theirs, folder, Spawner())
    theirs.close()
    children = ChildProcesses()
    children.add_fork(fork_server_pid)
    with locked(Path(folder, "runner.lock")):  # The last daemon's runner may be on its way out.
        pool = KeeperPool(Path(folder), children, boot_script, fork_server=ours)
        uvloop.run(_serve(host_socket, pool, fork_server_pid))


def _become(account: pwd.struct_passwd, folder: Path) -> None:
    os.initgroups(account.pw_name, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    has_home = os.path.isdir(account.pw_dir) and os.access(account.pw_dir, os.W_OK)
    os.environ["HOME"] = account.pw_dir if has_home else str(make_private(folder / "home"))


async def _serve(host_socket: socket.socket, pool: KeeperPool, fork_server_pid: int) -> None:
    """Serve the host until it hangs up, or until the fork server dies."""
    served = ServedHost(host_socket, pool)
    asyncio.get_running_loop().set_exception_handler(_quit_on_fault)
    while not served.ended.is_set() and fork_server_pid in pool.children:
        served.report_state()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(served.ended.wait(), REPORT_EVERY_S)
    served.close()
    await pool.close()


def _quit_on_fault(_: object, context: dict[str, object]) -> None:
    """Exit on any unhandled exception. The host starts another runner, which adopts the jobs."""
    print(f"the runner crashed: {context.get('exception')!r}", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    main()
