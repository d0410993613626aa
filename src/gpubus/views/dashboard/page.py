"""The dashboard's page. Its style and script are inline, and its policy admits nothing else."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files

from gpubus.views.dashboard.source import SPANS_S


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


_HERE = files("gpubus.views.dashboard")
_STYLE = files("gpubus.reports").joinpath("page.css").read_text() + (_HERE / "live.css").read_text()
_SCRIPT = (_HERE / "live.js").read_text()
_STYLE_HASH = _hash(_STYLE)
_SCRIPT_HASH = _hash(_SCRIPT)
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; script-src 'sha256-{_SCRIPT_HASH}'; "
    "img-src data:; connect-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)
# The page's parts, from top to bottom. Each is an element with that id, which live.js replaces.
ORDER = (
    "trouble",
    "tiles",
    "job",
    "gpus",
    "hosts",
    "queue",
    "timeline",
    "ended",
    "runs",
    "network",
    "usage",
)


def page(parts: Mapping[str, str], span: str) -> str:
    """Return the page, from the HTML of each of its parts and the time span that is chosen."""
    spans = "".join(
        f"<option selected>{each}</option>" if each == span else f"<option>{each}</option>"
        for each in SPANS_S
    )
    body = "\n".join(f'<div id="{name}" class="part">{parts[name]}</div>' for name in ORDER)
    return f"""<!doctype html>
<html lang="en" class="auto"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>gpubus</title><link rel="icon" href="data:,"><style>{_STYLE}</style></head>
<body><header><h1>gpubus</h1><nav>
<input id="search" type="search" placeholder="Find a job or a user" aria-label="Find">
<select id="span" aria-label="Time shown">{spans}</select>
<select id="theme" aria-label="Theme"><option>auto</option><option>light</option>
<option>dark</option></select></nav></header>
<p id="message" class="warning" role="alert" hidden></p>
<main>{body}</main>
<script>{_SCRIPT}</script></body></html>
"""
