"""Loads a scenario for `emulate` or `serve --scenario`, with the way to save its run."""

from collections.abc import Callable
from pathlib import Path

from gpubus.cluster.scenarios.scenario_files import check_no_pausing, scenario_of
from gpubus.cluster.scenarios.shared_home import Emulation
from gpubus.home.settings import parse_document
from gpubus.home.texts import read_text
from gpubus.model.events import Event, Sink
from gpubus.reports.folder import new_folder, record
from gpubus.reports.summary import Summary


def load_scenario_run(
    path: Path, seed: int | None, out: Path | None, on_saved: Callable[[Path, Summary], None]
) -> Emulation:
    """Return the scenario in `path`, ready to run as real processes.

    When the run ends it is saved in `out`, or else in a new folder, and `on_saved` is told where.
    """
    text = read_text(path)
    document = parse_document(text, path)
    if seed is not None:
        document["seed"] = seed
    scenario = scenario_of(document, path)
    check_no_pausing(scenario, path)

    def save(events: list[Event]) -> None:
        def replay(sink: Sink) -> None:
            for event in events:
                sink(event)

        folder = out or new_folder(f"{path.stem}-emulated-{scenario.seed}")
        on_saved(folder, record(replay, folder, text))

    return Emulation(scenario, path, save)
