"""Tells of a job's end: posts its facts to a webhook, or runs a command with them."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

PAUSES_S = (1, 5, 25, 60)


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """Following one would make the post a GET, which tells nobody anything."""


def post(url: str, facts: str) -> str | None:
    """Returns what went wrong. That names the host alone: the rest of a webhook is a secret."""
    request = urllib.request.Request(url, facts.encode(), {"Content-Type": "application/json"})
    for pause_s in (*PAUSES_S, 0):
        try:
            urllib.request.build_opener(NoRedirects).open(request, timeout=20).close()
            return None
        except urllib.error.HTTPError as error:
            why = f"answered {error.code} {error.reason}"
            if error.code < 500 and error.code != 429:
                break
        except OSError as error:
            why = f"cannot be reached: {getattr(error, 'reason', error)}"
        time.sleep(pause_s)
    return f"error: the webhook at {urllib.parse.urlsplit(url).hostname} {why}."


def run(command: str, facts: str) -> int:
    job = json.loads(facts)
    names = {"JOB_ID": "id", "JOB_NAME": "name", "JOB_STATE": "state", "EXIT_CODE": "exit_code"}
    for variable, key in {**names, "MESSAGE": "text"}.items():
        value = "" if job[key] is None else str(job[key])
        os.environb[f"GPUBUS_{variable}".encode()] = value.replace("\0", "").encode(
            errors="replace"
        )
    shell = shutil.which("bash") or "/bin/sh"
    return subprocess.run([shell, "-c", command], input=f"{facts}\n".encode()).returncode


if __name__ == "__main__":
    target, ended = os.environ.pop("GPUBUS_NOTIFY"), os.environ.pop("GPUBUS_ENDED")
    is_url = target.lower().startswith(("http://", "https://"))
    sys.exit(post(target, ended) if is_url else run(target, ended))
