"""Builds a small container image out of this machine's own programs, and serves it as a registry.

The image has dash, a few tools and the system's Python, and no bash. Run as a script, this module
is the registry: `python images.py FOLDER PORT`, where FOLDER is an unpacked OCI archive.
"""

import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PROGRAMS = ("sh", "cat", "env", "id", "mkdir", "sleep", "touch")
VARIABLES = ["PATH=/image/bin:/bin", "MAKER=the image's", "PYTHONPATH=/image/lib"]
SYSTEM_PYTHON = Path("/usr/bin/python3")
_NOT_NEEDED = re.compile(r"/(test|config-[^/]*|ensurepip|lib2to3|pydoc_data|distutils)(/|$)")
_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"


def _add(archive, name, data, mode=0o644):
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), mode
    archive.addfile(entry, io.BytesIO(data))


def _libraries_of(files):
    listing = subprocess.run(["ldd", *files], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"(/\S+) \(0x", listing))


def _layer():
    programs = {f"bin/{name}": Path(shutil.which(name, path="/usr/bin:/bin")) for name in PROGRAMS}
    standard = Path("/usr/lib", SYSTEM_PYTHON.resolve().name)
    programs["usr/bin/python3"] = SYSTEM_PYTHON
    libraries = _libraries_of([*programs.values(), *standard.glob("lib-dynload/*.so")])
    files = programs | {name[1:]: Path(name) for name in libraries}
    for path in standard.rglob("*"):
        if path.is_file() and not _NOT_NEEDED.search(str(path)):
            files[str(path)[1:]] = path
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, name)
        _add(archive, "image/bin/python", b'#!/bin/sh\nexec /usr/bin/python3 "$@"\n', 0o755)
        _add(archive, "image/lib/baked.py", b"NAME = 'baked in'\n")
        _add(archive, "etc/passwd", b"root:x:0:0::/root:/bin/sh\n")
        _add(archive, "etc/group", b"root:x:0:\n")
    return layer.getvalue()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def build_archives(folder):
    """Write `docker.tar` and `oci.tar` there, and return the digest of the image's manifest."""
    layer = _layer()
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        # A job's command, folder and account must win over these.
        "config": {"Env": VARIABLES, "Entrypoint": ["/nowhere"], "WorkingDir": "/", "User": "7"},
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    config = json.dumps(config).encode()
    with tarfile.open(folder / "docker.tar", "w") as archive:
        _add(archive, "layer.tar", layer)
        _add(archive, "config.json", config)
        listing = [{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": ["lab/tiny:1"]}]
        _add(archive, "manifest.json", json.dumps(listing).encode())
    with tarfile.open(folder / "oci.tar", "w") as archive:
        for name in ("blobs", "blobs/sha256"):
            archive.add(folder, name, recursive=False)

        def blob(kind, data):
            _add(archive, f"blobs/{_digest(data).replace(':', '/')}", data)
            media_type = f"application/vnd.oci.image.{kind}"
            return {"mediaType": media_type, "digest": _digest(data), "size": len(data)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST_TYPE,
            "config": blob("config.v1+json", config),
            "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, 1))],
        }
        described = blob("manifest.v1+json", json.dumps(manifest).encode())
        index = {"schemaVersion": 2, "manifests": [described]}
        _add(archive, "index.json", json.dumps(index).encode())
        _add(archive, "oci-layout", b'{"imageLayoutVersion": "1.0.0"}')
    return described["digest"]


class Registry(BaseHTTPRequestHandler):
    """Has the one image, as lab/tiny:1."""

    def do_GET(self):
        folder = Path(sys.argv[1])
        digest = json.loads((folder / "index.json").read_text())["manifests"][0]["digest"]
        path = self.path.replace("/manifests/1", f"/manifests/{digest}")
        found = re.fullmatch(r"/v2/lab/tiny/(?:manifests|blobs)/sha256:(\w+)", path)
        if not found and path != "/v2/":
            self.send_error(404)
            return
        data = (folder / "blobs/sha256" / found[1]).read_bytes() if found else b"{}"
        self.send_response(200)
        self.send_header("Content-Type", _MANIFEST_TYPE)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Docker-Content-Digest", _digest(data))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Registry)
    print("listening", flush=True)
    server.serve_forever()
