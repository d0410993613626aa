"""What the reference in `--image` names: an image in a registry, in Podman's store or in a file."""

import re
from typing import Literal, NamedTuple

from gpubus.model.errors import InputError

_SIF_SUFFIXES = (".sif", ".simg")
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_ARCHIVE_PREFIXES = ("docker-archive:", "oci-archive:")
_LIBRARY_PREFIXES = ("library://", "oras://")
_OTHER_TRANSPORTS = ("docker-daemon:", "containers-storage:")
_IMAGE_ID = r"(?:sha256:)?[0-9a-f]{64}|[0-9a-f]{12}"
# The grammar of Docker's references. A first part is a registry if it has a dot or a port.
_REFERENCE = (
    r"(?:(?P<registry>localhost|[a-zA-Z0-9][\w-]*(?:\.[\w-]+)+(?::\d+)?|[a-zA-Z0-9][\w-]*:\d+)/)?"
    r"(?P<path>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?P<tag>:\w[\w.-]{0,127})?"
    r"(?P<digest>@sha256:[0-9a-f]{64})?"
)
_ADVICE = (
    "Give a name such as pytorch/pytorch:2.4.0-cuda12.4-cudnn9-runtime, or the path of a .sif or "
    ".tar file."
)


class Image(NamedTuple):
    """A parsed reference."""

    # "registry" is Docker's kind of registry, and "library" is one that only Apptainer can read.
    source: Literal["registry", "library", "store", "sif", "archive"]
    location: str  # A file's path, or else the whole name, with its registry and its tag.
    # For a registry's image: the name to look for in Podman's store before the registry is asked.
    local_name: str | None = None

    def is_file(self) -> bool:
        return self.source in ("sif", "archive")

    def is_on_loopback(self) -> bool:
        """Tell whether the registry is on the host itself, where it needs no certificate."""
        return bool(re.match(r"(?:localhost|127\.0\.0\.1):\d+/", self.location))


def parse_image(text: str) -> Image:
    """Return what a reference names, or raise InputError. No location is a program's option."""
    if not text.isprintable():
        raise InputError(f"{text!r} is no image's name or path.\n{_ADVICE}")
    if text.startswith(_ARCHIVE_PREFIXES):
        return Image("archive", text.partition(":")[2])
    if text.startswith(_LIBRARY_PREFIXES) and " " not in text:
        return Image("library", text)
    if "://" not in text and text.endswith(_SIF_SUFFIXES):
        return Image("sif", text)
    if "://" not in text and text.endswith(_ARCHIVE_SUFFIXES):
        return Image("archive", text)
    if re.fullmatch(_IMAGE_ID, text):
        return Image("store", text)
    name = text.removeprefix("docker://")
    match = re.fullmatch(_REFERENCE, name, re.ASCII)
    if match is None or text.startswith(_OTHER_TRANSPORTS):
        raise InputError(f"{text!r} is no image's name or path.\n{_ADVICE}")
    registry = match["registry"] or "docker.io"
    if registry == "localhost":
        return Image("store", name)
    path = match["path"]
    if registry == "docker.io" and "/" not in path:
        path = f"library/{path}"
    version = match["digest"] or match["tag"] or ":latest"
    return Image("registry", f"{registry}/{path}{version}", name if name == text else None)


def with_path(text: str, path: str) -> str:
    """Return the reference of an image file, with the file named by another path."""
    return text.removesuffix(parse_image(text).location) + path
