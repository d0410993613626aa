"""What `--image` means for a job at submit, above all where the image is a file.

A file below the top of the job's folder is named from the folder where the job starts, and goes
along in a snapshot. Any other is named by its whole path, and must be on the job's host.
"""

import os
import re

from gpubus.messages.specs import JobSpec
from gpubus.model.errors import InputError
from gpubus.model.images import parse_image, with_path


def from_folder(reference: str, folder: str) -> str:
    """Return the reference with its file, if it names one, taken to be named from `folder`."""
    image = parse_image(reference)
    if not image.is_file():
        return reference
    path = os.path.join(folder, os.path.expanduser(image.location))
    return with_path(reference, os.path.normpath(path))


def with_image_placed(spec: JobSpec) -> JobSpec:
    """Return the spec with its image's file, which has a whole path, named as its host needs."""
    image = parse_image(spec.image)
    if not image.is_file() or not image.location.startswith(
        os.path.join(os.fsdecode(spec.cwd), "")
    ):
        return spec
    path = os.path.relpath(image.location, os.fsdecode(spec.starting_folder()))
    may_come_later = spec.after or spec.after_any or _is_in_a_data_set(image.location, spec)
    if not (may_come_later or os.path.isfile(image.location)):
        raise InputError(
            f"--image names {path}, and there is no such file here.\n"
            "For a file that only the hosts have, give its whole path there."
        )
    return spec._replace(image=with_path(spec.image, path))


def include_patterns(spec: JobSpec) -> list[str]:
    """Return the pattern that puts the job's image in its snapshot, even if git ignores it."""
    image = parse_image(spec.image)
    if not image.is_file() or os.path.isabs(image.location):
        return []
    if _is_in_a_data_set(os.path.join(os.fsdecode(spec.starting_folder()), image.location), spec):
        return []
    return ["/" + re.sub(r"[][*?\\]", r"\\\g<0>", image.location)]


def _is_in_a_data_set(path: str, spec: JobSpec) -> bool:
    folders = (os.path.join(spec.cwd, mount.path, b"") for mount in spec.data)
    return os.fsencode(os.path.normpath(path)).startswith(tuple(folders))
