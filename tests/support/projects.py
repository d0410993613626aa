"""Small Python projects, as a lab would keep them."""

import json


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def project_files(name, dependencies=(), extra=(), more=""):
    """The package `mine` in a src/ folder. Its NAME, which `say-name` prints, is `name`."""
    pyproject = f"""\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "mine"
version = "1.0"
requires-python = ">=3.9"
dependencies = {json.dumps(list(dependencies))}
optional-dependencies = {{ more = {json.dumps(list(extra))} }}
scripts = {{ say-name = "mine:main" }}
{more}"""
    code = f"NAME = {name!r}\ndef main():\n    print(NAME)\n"
    return {"pyproject.toml": pyproject, "src/mine/__init__.py": code}


def write_project(folder, name, **options):
    write_files(folder, project_files(name, **options))
