"""`notebook`: starts JupyterLab on a GPU, or reconnects to it.

The notebook is an ordinary job, which runs api/job_scripts/notebook.py on the free port that its
host gives it. cli/notebook_visit.py does the rest.
"""

import argparse
import os

from gpubus.api.outputs import notebooks
from gpubus.api.submit.batch import Batch, describe_job_script
from gpubus.api.submit.options import KEYWORDS, OPTIONS, JobOptions
from gpubus.api.submit.project import find_project, read_project
from gpubus.api.submit.values import parse_count
from gpubus.cli import notebook_visit
from gpubus.cli.arguments import checked, count
from gpubus.cli.connection import connect
from gpubus.cli.job_options import add_notebook_options, options_of
from gpubus.cli.main import Action
from gpubus.messages.limits import HIGHEST_PORT
from gpubus.messages.specs import ANY_PORT
from gpubus.model.errors import InputError
from gpubus.model.job_scripts import NOTEBOOK, command_for
from gpubus.services.client import operations

# A notebook runs once and cold, whatever the project's defaults are.
_ONCE: JobOptions = {"warm": False, "retries": 0, "preemptible": False, "failover": False}


def define_notebook(parser: argparse.ArgumentParser) -> Action:
    add = parser.add_argument
    add("--job", type=count, metavar="ID", help="reconnect to this notebook, and start none")
    add("--local-port", type=checked(_port), metavar="PORT", help="the port that the link has")
    add_notebook_options(parser)
    parser.usage = "%(prog)s [OPTIONS]\n       %(prog)s --job ID"
    parser.description = (
        "Start JupyterLab on a GPU, and print a link that opens it on this machine.\n"
        "Notebooks come back here as they are saved.\n"
        "Ctrl-C twice ends the job. After a hang-up it keeps running."
    )
    return _notebook


def _port(text: str) -> int:
    if (port := parse_count(text)) > HIGHEST_PORT:
        raise InputError(f"a port is a number up to {HIGHEST_PORT}.")
    return port


def _notebook(arguments: argparse.Namespace) -> int:
    if arguments.job is not None:
        for name in KEYWORDS:
            if getattr(arguments, name, None) is not None:
                raise InputError(
                    f"{OPTIONS[name].flag} is for a new notebook, and --job reconnects to one.\n"
                    "Leave out one of the two."
                )
        return reconnect(arguments.job, local_port=arguments.local_port, fetch=arguments.fetch)
    batch = _describe({"name": "notebook", **options_of(arguments), **_ONCE})
    fetch = batch.fetch if arguments.fetch is None else arguments.fetch
    with connect(start=True) as session:
        return notebook_visit.start(session, batch, local_port=arguments.local_port, fetch=fetch)


def _describe(options: JobOptions) -> Batch:
    batch = describe_job_script(NOTEBOOK, command_for(NOTEBOOK, "python3"), {}, options)
    (spec,) = batch.specs
    ports = spec.ports if options.get("port") else ()  # A project's are those of its trainings.
    if any(each.port == ANY_PORT for each in ports):
        raise InputError(
            "JupyterLab has this job's --port 0.\n"
            "Give other servers' ports by number. For the link's port, use --local-port."
        )
    spec = spec._replace(
        interactive="notebook",
        ports=ports,
        outputs=spec.outputs and (*spec.outputs, notebooks.PATTERN),
        # The project's defaults may ask for a gang.
        nodes=1,
        gang=None,
        max_nodes=0,
    )
    return batch._replace(specs=[spec])


def reconnect(job_id: int, *, local_port: int | None = None, fetch: bool | None = None) -> int:
    """Print a notebook's link again, and go on as the command that started it did."""
    with connect() as session:
        job = session.run(operations.show(session.core, job_id))
        if job.spec.interactive != "notebook":
            raise InputError(
                f"job {job_id} is not a notebook.\n`gpubus jobs` lists the jobs that are running."
            )
        if job.user != session.user:
            raise InputError(f"job {job_id} is {job.user}'s, and only its owner may open it.")
        if fetch is None:
            project = find_project(os.fsdecode(job.spec.starting_folder()))
            fetch = project is None or read_project(project)[0].get("fetch", True)
        return notebook_visit.rejoin(session, job, local_port=local_port, fetch=fetch)
