"""The manual's examples are run, and its defaults are the real ones."""

import argparse
import re
import subprocess
import sys
from dataclasses import fields, replace

import pytest

import gpubus
from gpubus.api.results import JobResult
from gpubus.api.submit.options import JobOptions
from gpubus.cli.main import COMMANDS, define
from gpubus.cluster.scenarios.scenario_files import read_scenario
from gpubus.home.settings import (
    BusSettings,
    HostSettings,
    SchedulerSettings,
    StoreSettings,
    parse_settings,
)
from gpubus.train.cadence.settings import Settings
from gpubus.train.runs.run_spec import config_of
from support.cluster import ROOT


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_python_page(shared):
    (script,) = blocks("docs/guides/python.md", "python")
    output = subprocess.check_output([sys.executable, "-c", script], env=shared.env)
    assert [output.decode()] == blocks("docs/guides/python.md", "text")


def test_the_reference_names_every_command_option_and_export():
    pages = "".join(
        (ROOT / f"docs/reference/{name}.md").read_text() for name in ("interface", "job-options")
    )
    names = [*COMMANDS, *gpubus.__all__, *JobOptions.__annotations__, *JobResult.__annotations__]
    for command in COMMANDS:
        define(command, parser := argparse.ArgumentParser(add_help=False))
        names += [
            max(a.option_strings[:2], key=lambda o: o[:2] == "--")
            for a in parser._actions
            if a.option_strings and a.help != argparse.SUPPRESS
        ]
    assert {name for name in names if name not in pages} == set()


@pytest.mark.system
def test_the_cadence_script_and_its_settings(tmp_path):
    (script,) = blocks("docs/guides/cadence.md", "python")
    check = "assert (torch.load('model.pt')['weight'] - 1).abs().max() < 1e-3"
    subprocess.run([sys.executable, "-c", script + check], cwd=tmp_path, check=True)
    page = (ROOT / "docs/guides/cadence.md").read_text()
    assert [each.name for each in fields(Settings) if each.name not in page] == []


@pytest.mark.parametrize("kind", ["federated", "split"])
def test_the_training_configs_read_and_every_key_is_explained(kind, tmp_path):
    (tmp_path / "parts.py").touch()
    (tmp_path / "run.toml").write_text(*blocks(f"docs/guides/{kind}.md", "toml"))
    config_of(kind, ROOT / f"examples/{kind}.toml", None)
    config = config_of(kind, tmp_path / "run.toml", None)
    text = "".join((ROOT / f"docs/guides/{name}.md").read_text() for name in ("federated", "split"))
    keys = (
        key.name for each in (config, config.compression, *config.spokes()) for key in fields(each)
    )
    assert [key for key in keys if key not in text] == []


def test_the_settings_shown_are_the_defaults():
    settings = parse_settings("\n".join(blocks("docs/reference/settings.md", "toml")), ROOT)
    assert settings.scheduler == SchedulerSettings()
    assert (settings.store, settings.bus) == (StoreSettings(), (BusSettings(10),))
    assert settings.host[0] == replace(HostSettings("box1"), cpu_jobs=16)


def test_the_scenario_reads(tmp_path):
    (tmp_path / "s.toml").write_text("\n".join(blocks("docs/guides/scenarios.md", "toml")))
    (job,) = read_scenario(tmp_path / "s.toml").arrivals("client1")
    assert (job.at_s, job.budget_s, job.gpus) == (0.2, 2.8, 1)


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for target, part in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if part else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not part or part in anchors, (page.name, target, part)


def test_the_index_lists_every_page():
    docs = ROOT / "docs"
    index = (docs / "README.md").read_text()
    pages = [page.relative_to(docs) for page in docs.rglob("*.md") if page != docs / "README.md"]
    assert [page for page in pages if f"]({page})" not in index] == []
