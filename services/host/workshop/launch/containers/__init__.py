"""Runs a job with `--image` in a container, under Apptainer or Podman.

Both runtimes are used in one way, so that a job behaves alike under either. The image is unpacked
once into a plain folder (`images.py`). Each job gets a writable overlay of its own on that folder,
and shares the host's pids and network (`runtimes.py`). So a container's processes are descendants
of the job's keeper like any others, and all that watches or stops a job works on them unchanged.

The runtime is told nothing of the job's command or variables, since each runtime would alter them
in its own way. It only runs a shell script, which sets them (`container.py`, `variables.py`).
"""
