"""A real sshd and cron, with an account, a /run and crontabs that only their own mounts have."""

import json
import os
import pwd
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

from support.waiting import until

LOGIN = "gpubus-test"
_MOUNTS = """
set -e
mount --bind passwd /etc/passwd
mount --bind spool /var/spool/cron/crontabs
mount --bind /dev/null /etc/crontab
mount -t tmpfs none /etc/cron.d
resolver=$(readlink -m /etc/resolv.conf)
cat /etc/resolv.conf >resolv.conf || true
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd
case $resolver in /run/*) install -D -m 644 resolv.conf "$resolver"; esac
exec "$@"
"""


class Server:
    def __init__(self, folder):
        self.folder, self.home, self._daemons = folder, folder / "home", []
        folder.chmod(0o755)
        uid = next(n for n in range(47000, 60000) if n not in {p.pw_uid for p in pwd.getpwall()})
        account = f"{LOGIN}:*:{uid}:{uid}::{self.home}:/bin/sh\n"
        (folder / "passwd").write_text(Path("/etc/passwd").read_text() + account)
        self.home.mkdir()
        os.chown(self.home, uid, uid)
        (folder / "spool").mkdir()
        shutil.chown(folder / "spool", group="crontab")
        (folder / "spool").chmod(0o1730)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._configure()

    def _configure(self):
        folder = self.folder
        for key in ("host_key", "key"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "known_hosts").write_text(f"lab {(folder / 'host_key.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/key.pub\nStrictModes no\nAllowUsers {LOGIN}\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nLogLevel ERROR\n"
        )
        (folder / "ssh_config").write_text(
            f"HostName 127.0.0.1\nUser {LOGIN}\nIdentityFile {folder}/key\nIdentitiesOnly yes\n"
            f"IdentityAgent none\nHostKeyAlias lab\nUserKnownHostsFile {folder}/known_hosts\n"
        )

    def start(self):
        self._spawn("/usr/sbin/sshd", "-De", "-f", self.folder / "sshd_config")
        until(lambda: self.shell("true").returncode == 0)

    def boot(self):
        """A cron with a new /run takes it that the machine has just started."""
        self._spawn("/usr/sbin/cron", "-f")

    def _spawn(self, *command):
        private = ["unshare", "--mount", "--propagation=private", "sh", "-c", _MOUNTS, "sh"]
        self._daemons.append(subprocess.Popen([*private, *command], cwd=self.folder))

    def defaults(self):
        """An inventory's table, with this machine's way to a package index."""
        env = [f"{k}={v}" for k, v in os.environ.items() if k.startswith("PIP_") and "INDEX" in k]
        return (
            f'[defaults]\nport = {self.port}\npython = "/usr/bin/python3"\n'
            f'ssh_options = ["-F", "{self.folder}/ssh_config"]\n'
            f'pip_options = ["--no-compile"]\nenv = {json.dumps(env)}\n'
        )

    def shell(self, line):
        ssh = ["ssh", "-oBatchMode=yes", "-F", self.folder / "ssh_config", "-p", str(self.port)]
        return subprocess.run([*ssh, "lab", line], capture_output=True, text=True, input="")

    def gpubus(self, *arguments, home=None):
        prefix = f"GPUBUS_HOME={shlex.quote(str(home))} " if home else ""
        result = self.shell(f"{prefix}.local/bin/gpubus {shlex.join(map(str, arguments))}")
        assert result.returncode == 0, result.stderr
        return result.stdout

    def close(self):
        for daemon in self._daemons:
            daemon.terminate()
            daemon.wait()
