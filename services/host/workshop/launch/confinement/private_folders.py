"""The HOME and the TMPDIR that a user's confined jobs have in place of the account's."""

import hashlib
import os
import re
import site
import sys
from contextlib import suppress
from pathlib import Path

from gpubus.home.folders import parent_of
from gpubus.home.paths import make_private, owned_folder
from gpubus.model.errors import GpubusError
from gpubus.model.job_variables import Environment, with_additions

# A socket's path may have 107 bytes, and Python's multiprocessing adds 32 to TMPDIR for its own.
LONGEST_TMPDIR_BYTES = 70

# These lead to the submitter's or the account's own folders and services.
_LEFT_OUT = re.compile(
    rb"XDG_(CACHE|CONFIG|DATA|STATE)_HOME|XDG_RUNTIME_DIR|DBUS_SESSION_BUS_ADDRESS|SSH_AUTH_SOCK"
    rb"|TMP|TEMP"
)
# A profile may export its account's tokens, so only what finds software or a network is passed on.
_SAFE_TO_SHARE = re.compile(
    rb"USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_.*|TZ|(MAN|C|MODULE|LIBRARY_|LD_LIBRARY_|PKG_CONFIG_)?PATH"
    rb"|(CUDA|CUDNN|JAVA)_(HOME|PATH|ROOT)|NCCL_.*|NVIDIA_.*|CONDA_(EXE|PREFIX|PYTHON_EXE)"
    rb"|MAMBA_EXE|PYENV_(ROOT|VERSION)|VIRTUAL_ENV|MODULESHOME|LMOD_.*|BASH_FUNC_(module|ml).*"
    rb"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|PIP_CERT|(?i:no_proxy)"
    rb"|GIT_SSL_CAINFO|PYTHONPATH|CC|CXX|TORCH_CUDA_ARCH_LIST|CUDA_MPS_.*|(UCX|GLOO)_.*|FI_PROVIDER"
    rb"|(HF_HUB|HF_DATASETS|TRANSFORMERS)_OFFLINE|HF_HUB_(DISABLE_.*|.*_TIMEOUT)"
    rb"|CONDA_OVERRIDE_.*|(CONDA|MAMBA)_(SSL_VERIFY|OFFLINE)|PIXI_TLS_ROOT_CERTS"
    rb"|PIP_(TRUSTED_HOST|NO_INDEX|(DEFAULT_)?TIMEOUT)|UV_(NATIVE_TLS|OFFLINE|HTTP_TIMEOUT)"
)
_ADDRESSES = re.compile(
    rb"(?i:(https?|ftp|all)_proxy)|(PIP|UV)_((EXTRA_)?INDEX_URL|FIND_LINKS)|UV_DEFAULT_INDEX"
    rb"|HF_ENDPOINT"
)


def shareable(login: Environment) -> Environment:
    """Return the part of the account's login environment that another user's job may have."""
    return {
        name: value
        for name, value in login.items()
        if _SAFE_TO_SHARE.fullmatch(name) or (_ADDRESSES.fullmatch(name) and b"@" not in value)
    }


def with_private_folders(
    env: Environment, home: Path, tmpdir: Path, asked_for: tuple[bytes, ...]
) -> Environment:
    """Make the two folders, and return `env` pointing at them. Variables `asked_for` stay."""
    make_private(home)
    make_private(tmpdir)
    _lend_user_packages(home)
    kept = {k: v for k, v in env.items() if k in asked_for or not _LEFT_OUT.fullmatch(k)}
    folders = {b"HOME": bytes(home), b"TMPDIR": bytes(_short_name_for(tmpdir))}
    # As additions, they are not passed on to a child job, which may run on another host.
    additions = {name: path for name, path in folders.items() if name not in asked_for}
    return with_additions(_accounts_conda() | kept, additions)


def _accounts_conda() -> Environment:
    """Return the variable by which a setup line finds the conda that it would seek in `~`."""
    for name in ("miniconda3", "miniforge3", "anaconda3"):
        if os.path.isfile(conda := os.path.expanduser(f"~/{name}/bin/conda")):
            return {b"CONDA_EXE": os.fsencode(conda)}
    return {}


def _lend_user_packages(home: Path) -> None:
    """Let the host's Python find the account's `pip install --user` packages, such as gpubus."""
    if site.USER_SITE is None or site.USER_SITE not in sys.path:
        return
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    path = f".local/lib/{python}/site-packages/hosts_account.pth".encode()
    with suppress(OSError), parent_of(bytes(home), path, make=True) as (folder, name):
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with open(fd, "w") as file:
            file.write(f"import site; site.addsitedir({site.USER_SITE!a})\n")


def links_folder() -> Path:
    return Path(f"/var/tmp/gpubus-links-{os.getuid()}")


def _short_name_for(folder: Path) -> Path:
    """Return the folder's path, or a link to it if that path is too long to have sockets in it."""
    if len(bytes(folder)) <= LONGEST_TMPDIR_BYTES:
        return folder
    try:
        link = owned_folder(links_folder()) / hashlib.sha256(bytes(folder)).hexdigest()[:16]
        if not link.is_symlink():
            for other in link.parent.iterdir():
                if not other.exists():  # Its home has been deleted.
                    other.unlink(missing_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(folder)
    except (OSError, GpubusError):
        return folder
    return link
