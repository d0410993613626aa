"""`simulate`: runs a scenario or replays a trace, in virtual time.

With several seeds, or several values for a setting, a scenario becomes a **study**: every
combination is run, and the output is one CSV. With several queue orders, the runs are compared.
Several clusters are compared by `cli/cluster_comparison.py`.
"""

import argparse
import gc
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from gpubus.cli.arguments import add_json, checked
from gpubus.cli.cluster_comparison import compare_clusters, run_folders
from gpubus.cli.main import Action
from gpubus.cli.replays import BEHAVIOUR_OPTIONS, LIVE, add_behaviour_options, prepare_replays
from gpubus.cli.summaries import add_seed, print_summary
from gpubus.cli.tables import print_json, print_table
from gpubus.cli.terminal import say
from gpubus.cluster.scenarios.scenario import Scenario
from gpubus.cluster.scenarios.scenario_files import (
    check_ends,
    check_no_pausing,
    keys_not_simulated,
    notices_of_unused_speeds,
    read_document,
    read_scenario,
    scenario_of,
)
from gpubus.home.tables import one_of
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from gpubus.model.errors import InputError
from gpubus.model.units import format_duration
from gpubus.reports import comparison, figures, folder, study
from gpubus.sim.calibration import calibrate
from gpubus.sim.replay.run import replay
from gpubus.sim.simulation import check_slots, simulate
from gpubus.sim.variations import parse_seeds, parse_setting, varied

STUDY = "study.csv"


def define_simulate(parser: argparse.ArgumentParser) -> Action:
    parser.usage = "%(prog)s (SCENARIO | --trace FILE --cluster SPEC) [OPTIONS]"
    add = parser.add_argument
    add("scenario", nargs="?", type=Path, metavar="SCENARIO", help="a TOML file")
    add_seed(parser)
    add("--like", type=Path, metavar="DIR", help="take the jobs' costs from this emulated run")
    add(
        "--set",
        action="append",
        type=checked(parse_setting),
        metavar="KEY=A,B",
        help="vary a setting, as in host.slots=2,4; repeatable",
    )
    add("--seeds", type=checked(parse_seeds), metavar="1-10", help="run each; print one CSV")
    add(
        "--trace",
        metavar="FILE",
        help="CSV, SWF or sacct output, or `live` for this cluster's past",
    )
    add(
        "--cluster",
        action="append",
        metavar="SPEC",
        help="such as 16x8 or 1x2:V100,2x4:K80:12G; a scenario; live; live,1x4:H100. "
        "Give several to compare them",
    )
    add("--columns", metavar="A,B,...", help="the trace's column names, in place of its header")
    add_behaviour_options(parser)
    add("--queue", type=checked(_orders), metavar="A,B", help=f"of {', '.join(QUEUE_ORDERS)}")
    add("--placement", choices=PLACEMENTS, help="default: the scenario's; best-fit for 16x8")
    add(
        "--out", type=Path, metavar="DIR", help="the run folder (for a scenario, default: in runs/)"
    )
    add_json(parser)
    return _simulate


def _orders(text: str) -> list[str]:
    return list(dict.fromkeys(map(one_of(QUEUE_ORDERS), text.split(","))))


def _simulate(arguments: argparse.Namespace) -> int:
    if (arguments.scenario is None) == (arguments.trace is None):
        raise InputError("give either a scenario or --trace.\n`gpubus simulate --help` shows how.")
    of_scenarios = ("seed", "like", "set", "seeds")
    of_traces = ("cluster", "columns", *BEHAVIOUR_OPTIONS)
    for option in of_scenarios if arguments.trace else of_traces:
        if getattr(arguments, option) is not None:
            kind = "a scenario" if arguments.trace else "--trace"
            raise InputError(f"--{option.replace('_', '-')} goes only with {kind}.")
    _check_conflicts(arguments)
    # A run only ever adds to its history, which the collector would walk again and again.
    gc.set_threshold(200_000, 100, 100)
    if len(arguments.cluster or ()) > 1:
        compare_clusters(arguments)
    elif arguments.trace:
        _replay_trace(arguments)
    else:
        _play_scenario(arguments)
    return 0


def _check_conflicts(arguments: argparse.Namespace) -> None:
    """Refuse two options that set the same key, and an --out that would replace an input."""
    key_of_flag = {
        "seed": "seed",
        "seeds": "seed",
        "queue": "scheduler.queue",
        "placement": "scheduler.placement",
    }
    keys = [key for flag, key in key_of_flag.items() if getattr(arguments, flag) is not None]
    keys += [key for key, _ in arguments.set or ()]
    for key in keys:
        if keys.count(key) > 1:
            raise InputError(f"two options both set {key}.\nGive it once.")
    if arguments.out:
        outs = [arguments.out, *(arguments.out / order for order in arguments.queue or ())]
        specs = arguments.cluster or []
        if len(specs) > 1:
            outs += run_folders(arguments.out, specs, arguments.queue)
        ours = {
            (out / name).resolve() for out in outs for name in ("", folder.JOBS, folder.SCENARIO)
        }
        inputs = (arguments.scenario, arguments.trace, arguments.like, arguments.speeds)
        for given in filter(None, (*inputs, *specs)):
            if Path(given).resolve() in ours:
                raise InputError(f"--out would replace {given}.\nGive it another folder.")


def _play_scenario(arguments: argparse.Namespace) -> None:
    path = arguments.scenario
    settings = dict(arguments.set or ())
    document = read_document(path)
    vlans = sorted(
        {node.vlans[0] for node in scenario_of(document, path).nodes() if node.role == "bus"}
    )
    if arguments.like:
        document["work"] = _costs_like(arguments.like)
    if arguments.seed is not None:
        document["seed"] = arguments.seed
    if arguments.placement:
        document = varied(document, {"scheduler.placement": arguments.placement}, vlans)

    def scenario_with(choice: dict[str, str]) -> Scenario:
        scenario = scenario_of(varied(document, choice, vlans), path)
        check_ends(scenario, path)
        check_slots(scenario, path)
        check_no_pausing(scenario, path)
        return scenario

    if arguments.seeds or any(len(values) > 1 for values in settings.values()):
        if arguments.queue:
            settings["scheduler.queue"] = arguments.queue
        choices = [dict(zip(settings, each, strict=True)) for each in product(*settings.values())]
        points = [(choice, scenario_with(choice)) for choice in choices]
        _say_what_is_not_simulated(scenario for _, scenario in points)
        _run_study(arguments, points)
        return
    choice = {key: values[0] for key, values in settings.items()}
    plain = scenario_with(choice)
    _say_what_is_not_simulated([plain])
    for notice in notices_of_unused_speeds(plain):
        say(notice)
    orders = arguments.queue or [plain.scheduler.queue]
    arguments.out = arguments.out or folder.new_folder(f"{path.stem}-simulated-{plain.seed}")
    scenarios = {order: scenario_with({**choice, "scheduler.queue": order}) for order in orders}
    _run_each(arguments, {order: partial(simulate, s, path.stem) for order, s in scenarios.items()})


def _say_what_is_not_simulated(scenarios: Iterable[Scenario]) -> None:
    if keys := sorted({key for each in scenarios for key in keys_not_simulated(each)}):
        say(f"a simulation has no real processes, so it does not use [[host]]'s {', '.join(keys)}.")


def _costs_like(run: Path) -> dict[str, float]:
    """Return a scenario's `work` table, with the costs that an emulated run measured."""
    history = folder.read_run(run)
    if not (run / folder.SCENARIO).exists():
        raise InputError(
            f"{run} is not an emulated run.\nGive --like one that `gpubus emulate` wrote."
        )
    work = calibrate(history, read_scenario(run / folder.SCENARIO), str(run))
    say(
        f"like {run}: a job starts in {format_duration(work.startup)}, computes for "
        f"{work.share:.1%} of its budget, and ends {format_duration(work.overhead)} late."
    )
    return vars(work)


def _run_study(
    arguments: argparse.Namespace, points: list[tuple[dict[str, str], Scenario]]
) -> None:
    """Run each scenario under each seed. A point is a choice of settings, with its scenario."""
    rows = []
    for choice, scenario in points:
        runs = [replace(scenario, seed=seed) for seed in arguments.seeds or [scenario.seed]]
        summaries = [folder.record(partial(simulate, run, "study"), None) for run in runs]
        rows.append([*choice.values(), *study.study_row(summaries)])
        if sys.stderr.isatty():
            say(f"{len(rows)} of {len(points)} settings done.")
    first_choice, _ = points[0]
    header = (*first_choice, *study.COLUMNS)
    if arguments.json:
        print_json([dict(zip(header, row, strict=True)) for row in rows])
    else:
        folder.write_csv(sys.stdout, header, rows)
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
        with (arguments.out / STUDY).open("w", newline="") as file:
            folder.write_csv(file, header, rows)
        say(f"the study is in {arguments.out / STUDY}.")


def _replay_trace(arguments: argparse.Namespace) -> None:
    if arguments.cluster is None and arguments.trace != LIVE:
        raise InputError("a trace needs a cluster to run on.\nAdd one, as in --cluster 16x8.")
    replays = prepare_replays(arguments, arguments.cluster or [LIVE])
    for notice in replays.notices:
        say(notice)
    (cluster,) = replays.clusters
    plays = {
        order: partial(
            replay,
            replays.trace,
            cluster.under(order, arguments.placement),
            behaviour=replays.behaviour,
        )
        for order in arguments.queue or [cluster.policy.queue]
    }
    _run_each(arguments, plays)


def _run_each(arguments: argparse.Namespace, plays: dict[str, "partial[None]"]) -> None:
    """Do one run for each queue order. If there are several, each has a folder of its own."""
    out: Path | None = arguments.out
    if len(plays) == 1:
        (play,) = plays.values()
        print_summary(folder.record(play, out), as_json=arguments.json, folder=out)
        return
    summaries = {order: folder.record(play, out and out / order) for order, play in plays.items()}
    if arguments.json:
        print_json(summaries)
    else:
        header, rows = comparison.side_by_side(summaries)
        print_table((header[0].upper(), *header[1:]), rows)
        print("", "MEAN JCT", *comparison.text_bars(summaries), sep="\n")
    for line in dict.fromkeys(line for s in summaries.values() for line in figures.warnings(s)):
        say(line)
    if out:
        page = out / folder.COMPARISON
        page.write_text(comparison.comparison_page(summaries), "utf-8")
        say(f"the runs are in {out}, a folder for each order. Their plots: {page}")
    elif not arguments.json:
        say("add --out DIR for a page of plots.")
