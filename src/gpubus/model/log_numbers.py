"""Reads the numbers that a training script prints. Every view of a job's log uses this parser.

A line has **counters**, which say how far the job has got (`step 250`, `Epoch [1/5]`, a bar's
`45/100`), and **metrics**, which are all its other named numbers. Any name counts in `name=1.5`,
`name: 1.5` and JSON. With only a space between, as in `loss 1.5`, the name must be a well-known
one, or the pair must stand alone between commas or bars on a line that has a counter.

Names are given in lower case. Words such as `val` or `best` before a name become part of it, so
`val loss 1.25` is `val_loss`. A percentage is the number as printed, without its sign.

A host follows a running job by the **place** of each line: its counters, and what they count.

The time is linear in the length of a line: each repeat in a pattern here has a small bound.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_LINE = 8192  # Of a longer line, only the start is read.

_NUMBER = (
    r"[-+]?(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3}){1,5}|[0-9]{1,20})(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
    r"(?:[eE][-+]?[0-9]{1,3})?|[-+]?(?i:nan|infinity|inf)"
)
_PAIR = re.compile(
    r"""(?<![\w./@-])(?:(?P<quote>["'])(?P<quoted>[^\W\d][\w /@.()%-]{0,60})(?P=quote)"""
    r"|(?P<name>[^\W\d][\w/@.-]{0,60}(?<![.-]))(?: ?\((?:%|m?s|[MG]i?B)\))?)"
    r"(?P<separator>[ \t]{0,20}(?:[=:]|-{1,2}>)[ \t]{0,20}| (?:is|of|was) |[ \t]{1,20})"
    r"""["'\[]?(?:(?:tensor|Array|array|np\.float[0-9]{2})\(\[?)?"""
    rf"(?>(?P<number>{_NUMBER}))(?:(?: ?/ {{0,12}}| of )(?P<out_of>[0-9][0-9,]{{0,18}}(?<!,)))?"
    r"(?P<unit> ?%|[kKM](?!\w)|(?:[mun]?s|sec|min|it/s|s/it|[KMGT]i?B)(?!\w))?"
    r"(?![\w/]|[.,-][0-9]|:[0-9]{2}(?![0-9]|/|%)|-[A-Za-z])"
)
# A bar's count: tqdm's and Lightning's after the bar, and Keras's at the start of the line.
_BAR = re.compile(r"(?:\| {0,8}|[━─] )([0-9]{1,12})/([0-9]{1,12}) (?:\[|[0-9]{1,3}:|batches)")
# All of tqdm's count and rate: `45/100 [00:01<00:02, 3.1it/s`, or `45it [00:01, 2.0s/it`.
_TQDM = re.compile(
    r"(?<![\w./])(?P<value>[0-9]{1,12})(?:/(?:(?P<total>[0-9]{1,12})|\?)| ?[A-Za-z]{1,12})"
    r" \[[0-9:]{5,12}(?:<[0-9:?]{1,12})?, {1,8}(?:\?|[0-9.]{1,12})"
    r"(?: ?(?P<unit>[A-Za-z]{1,20})/s|s/ ?(?P<slow_unit>[A-Za-z]{1,20}))"
)
_CURSOR_UP = "\x1b[A"  # tqdm writes one after a nested bar for each bar above it.
_KERAS_BAR = re.compile(r" {0,12}([0-9]{1,12})/([0-9]{1,12}) (?:\[[=>.]|[━─]|- [0-9])")
# PyTorch's examples: `Epoch: [3][100/5005]` and `Epoch: 3 [640/60000 (1%)]`.
_AFTER_EPOCH = re.compile(r"\]? {0,3}\[ {0,8}([0-9]{1,12})/([0-9]{1,12})[\] ]")
_EPOCH_AND_STEP = re.compile(r"\[([0-9]{1,6}), {1,8}([0-9]{1,12})\] loss")  # `[1,  2000] loss: 2`
_TABLE_ROW = re.compile(
    rf"[|│┃] {{0,60}}([A-Za-z_][\w/@.-]{{0,60}}) {{0,60}}[|│┃] {{0,60}}({_NUMBER}) {{0,60}}[|│┃]"
)
_LABEL = re.compile(r"\[(?P<rank>rank [0-9]{1,9})\] ")
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;:?]{0,64}[A-Za-z]")
_WORDS_BEFORE = re.compile(r"(?:[A-Za-z][\w-]{0,20} ){1,3}\Z")
_HEADING = re.compile(r"(?i)(?<![\w/])(val|valid|validation|test|eval)(?: set| results)?[:\]]")
_ACCURACY_OF = re.compile(r"(?i)(?<=accuracy) (?:of|on) the [^:=]{1,60}(?=:)")
_PROSE_AFTER = re.compile(r" [a-z]{2,20}(?![\w/]| ?[=:]| [-+.0-9])")
_PERCENT_AFTER = re.compile(r" ?\([0-9.]{1,8} ?%\)")

_COUNTER_OF = {
    **dict.fromkeys(("step", "global_step", "train_step", "num_updates"), "step"),
    **dict.fromkeys(("iter", "iteration", "itr"), "iter"),
    **dict.fromkeys(("batch", "batch_idx"), "batch"),
    **{name: name for name in ("epoch", "episode", "round")},
}
STEP_COUNTERS = ("step", "iter", "batch")  # Those that may start again in each epoch.
EPOCH_COUNTERS = ("epoch", "episode", "round")
COUNTERS = (*STEP_COUNTERS, *EPOCH_COUNTERS)  # The finest first.
_STEP_WORD = re.compile(r"(?<![a-z])(?:step|iter|itr|batch|num_updates)")
_EPOCH_WORD = re.compile(r"epoch|episode|round")
_SIGN_OF_A_PLACE = re.compile(
    rb"step|it(?:e?r|/s)|batch|num_updates|ep(?:och|isode)|round|/[0-9]{1,12} |s/|\] loss"
)
LONGEST_TITLE = 80

_QUALITY = re.compile(
    r"loss|accuracy|perplexity|reward|score|precision|recall|bleu|rouge|(?:^|[_/.-])"
    r"(?:acc|ppl|error|err|auc|auroc|f1|m?iou|map|mae|r?mse|wer|cer|psnr|ssim|dice|fid|bpc|nll"
    r"|elbo|r2|prec|top-?[15])(?:$|[_/.@0-9-])"
)
_SETTINGS = frozenset({"lr", "learning_rate", "grad_norm", "gnorm", "mfu"})
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "test", "eval", "dev"})
_QUALIFIERS = _SPLITS | {
    *("best", "final", "avg", "average", "mean", "total", "running", "max", "min"),
    *("top1", "top5", "top-1", "top-5", "f1", "learning", "grad", "gradient"),
    *("policy", "value", "actor", "critic", "generator", "discriminator", "kl", "recon", "lm"),
}
_NOT_METRICS = frozenset(
    {
        *("timestamp", "_timestamp", "ts", "date", "created", "eta", "v_num", "version"),
        *("pid", "port", "rank", "local_rank", "line", "lineno", "errno", "cuda", "gpu", "device"),
        *("info", "debug", "warning", "warn", "critical", "root", "__main__", "localhost"),
    }
)
_NOT_A_METRIC = re.compile(r"^ERROR$|[a-z](?:Error|Warning|Exception)$|\.(?:py|cc|cpp|cu|h)$")
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6}
_UNIX_TIMES_FROM = 1e9


class Count(NamedTuple):
    """A counter's value, and the value at which it ends, if the line gives that."""

    value: float
    total: float | None = None


class Numbers(NamedTuple):
    """What one line of a log says."""

    counters: dict[str, Count]  # By one of the names in COUNTERS.
    metrics: dict[str, float]
    rank: str = ""  # Such as "rank 1", in a gang's log.


class Place(NamedTuple):
    """Where one line of a log says that the job is."""

    kind: str  # What counts the step: "bar" for tqdm's, one of STEP_COUNTERS, or else "epoch".
    step: Count | None
    epoch: Count | None  # Or the episode, or the round.
    title: str  # The text before the count, in lower case.
    metrics: dict[str, float]
    unit: str = ""  # A bar's, in lower case, such as "it" or "mb".
    depth: int = 0  # How many bars are open above this one.


def without_escape_sequences(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub("", text)


def is_a_quality(name: str) -> bool:
    """Return whether a name is that of a well-known measure of a model, such as a loss."""
    return _QUALITY.search(name) is not None


def numbers_by_line(log: str) -> Iterator[Numbers]:
    """Yield the numbers of each line that has any. Each state of a progress bar is a line."""
    for line in _lines(log):
        numbers = numbers_in(line)
        if numbers.counters or numbers.metrics:
            yield numbers


def last_numbers(log: str) -> Numbers:
    """Return the last value of each counter and metric in a log. A gang's lowest rank wins."""
    # Lines that differ only in their numbers have the same names, so the last of them will do.
    last_of_shape: dict[str, str] = {}
    for line in _lines(log):
        label = _LABEL.match(line)
        shape = (label[0] if label else "") + re.sub(r"(?<![\w@-])[0-9]{1,99}", "0", line)
        last_of_shape.pop(shape, None)
        last_of_shape[shape] = line
    lines = [numbers_in(line) for line in last_of_shape.values()]
    last = Numbers(counters={}, metrics={})
    for numbers in sorted(lines, key=lambda each: -int(each.rank.removeprefix("rank ") or 0)):
        last.counters.update(numbers.counters)
        last.metrics.update(numbers.metrics)
    return last


def may_have_a_place(line: bytes) -> bool:
    """Return whether `place_in` could find anything in a line. This is far quicker to ask."""
    return _SIGN_OF_A_PLACE.search(line.lower()) is not None


def place_in(line: str) -> Place | None:
    """Return the place that a line gives, if it has a counter or a progress bar."""
    counters, metrics, _ = numbers_in(line)
    epoch = next((counters[name] for name in EPOCH_COUNTERS if name in counters), None)
    text = without_escape_sequences(line[:LONGEST_LINE])
    if bar := _TQDM.search(text):
        return Place(
            kind="bar",
            step=Count(float(bar["value"]), float(bar["total"]) if bar["total"] else None),
            epoch=epoch,
            title=text[: bar.start()].lower()[:LONGEST_TITLE],
            metrics=metrics,
            unit=(bar["unit"] or bar["slow_unit"]).lower(),
            depth=line.count(_CURSOR_UP),
        )
    if not counters:
        return None
    kind = next((name for name in STEP_COUNTERS if name in counters), "epoch")
    text = text.lower()
    word = (kind != "epoch" and _STEP_WORD.search(text)) or _EPOCH_WORD.search(text)
    title = text[: word.start()] if word else ""
    return Place(
        kind=kind,
        step=None if kind == "epoch" else counters[kind],
        epoch=epoch,
        title=title[-LONGEST_TITLE:],
        metrics=metrics,
    )


def _lines(log: str) -> list[str]:
    return re.split(r"[\r\n]", log)


def numbers_in(line: str) -> Numbers:
    """Return the counters and the metrics of one line."""
    if len(line) > LONGEST_LINE:
        line = line[:LONGEST_LINE].rpartition(" ")[0]  # Half a number would be a wrong one.
    line = without_escape_sequences(line).replace("\b", "")
    label = _LABEL.match(line)
    numbers = Numbers(counters={}, metrics={}, rank=label["rank"] if label else "")
    line = line[label.end() :] if label else line
    if (fields := _json_object(line)) is not None:
        for name, value in _flattened(fields):
            _add(numbers, name, value)
    elif row := _TABLE_ROW.fullmatch(line.strip()):
        _add(numbers, row[1], _value_of(row[2]))
    else:
        _add_pairs(numbers, _ACCURACY_OF.sub("", line))
    return numbers


def _json_object(line: str) -> dict[str, object] | None:
    if not line.lstrip().startswith('{"'):
        return None
    try:
        fields: dict[str, object] = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None
    return fields


def _flattened(fields: dict[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield each number of an object. `{"val": {"loss": 1}}` has one named `val/loss`."""
    for key, value in fields.items():
        name = prefix + key[:60]
        if isinstance(value, float):
            yield name, value
        elif isinstance(value, str) and re.fullmatch(_NUMBER, value):
            yield name, _value_of(value)
        elif isinstance(value, dict) and prefix.count("/") < 3:
            yield from _flattened(value, f"{name}/")


def _value_of(number: str) -> float:
    return float(number.replace(",", ""))


def _add(numbers: Numbers, name: str, value: float, total: float | None = None) -> None:
    name = name.lower().replace(" ", "_")
    last_part = name.rpartition("/")[2]
    if counter := _COUNTER_OF.get(last_part):
        if 0 <= value < 2**62:
            numbers.counters.setdefault(counter, Count(value, total))
    elif name and name not in _NOT_METRICS and not ("time" in name and value >= _UNIX_TIMES_FROM):
        numbers.metrics[name] = value


def _add_pairs(numbers: Numbers, line: str) -> None:
    """Add each name that is followed by a number, and the count of a progress bar."""
    pairs = list(_PAIR.finditer(line))
    bar = _KERAS_BAR.match(line) or _BAR.search(line)
    has_a_counter = any((pair["name"] or "").lower() in _COUNTER_OF for pair in pairs)
    split = None  # In `val loss 1.2 acc 0.6`, the accuracy is of `val` too.
    end = 0
    for pair in pairs:
        before = line[max(end, pair.start() - 70) : pair.start()]
        end = pair.end()
        if line.startswith("%|", end - 1):  # It is a bar's title, as in `Training: 45%|###`.
            continue
        name = pair["quoted"] or pair["name"]
        value = _value_of(pair["number"])
        total = _value_of(pair["out_of"]) if pair["out_of"] else None
        if heading := _HEADING.search(before):
            split = heading[1].lower()
        if name.lower() in _COUNTER_OF:
            _add(numbers, name, value, total)
            if name.lower() == "epoch":
                bar = bar or _AFTER_EPOCH.match(line, end)
            continue
        qualifiers = [] if pair["quoted"] else _qualifiers_in(before)
        name = "_".join([*qualifiers, name])
        if not _is_a_metric(pair, name.lower(), before, has_a_counter):
            continue
        if total is not None:  # As in `Accuracy: 9876/10000 (99%)`.
            if not total or not is_a_quality(name.lower()):
                continue
            value = (100 * value if _PERCENT_AFTER.match(line, end) else value) / total
        if own_split := _SPLITS.intersection(qualifiers):
            split = min(own_split)
        elif split and is_a_quality(name.lower()) and not _has_a_split(name):
            name = f"{split}_{name}"
        _add(numbers, name, value * _MULTIPLES.get(pair["unit"], 1))
    if place := _EPOCH_AND_STEP.match(line):
        numbers.counters.update(epoch=Count(float(place[1])), step=Count(float(place[2])))
    if bar and not numbers.counters.keys() & STEP_COUNTERS:
        numbers.counters["step"] = Count(float(bar[1]), float(bar[2]))


def _has_a_split(name: str) -> bool:
    return not _SPLITS.isdisjoint(re.split(r"[_/.-]", name.lower()))


def _qualifiers_in(before: str) -> list[str]:
    """Return the words just before a name that belong to it, such as `best` and `val`."""
    words = _WORDS_BEFORE.search(before)
    found: list[str] = []
    for word in reversed(words[0].lower().split() if words else []):
        if word not in _QUALIFIERS:
            break
        found.insert(0, word)
    return found


def _is_a_metric(pair: re.Match[str], name: str, before: str, has_a_counter: bool) -> bool:
    """Tell a metric from prose such as `saved 3 files`, and from the likes of `cuda:0`."""
    if pair["name"] and _NOT_A_METRIC.search(pair["name"]):
        return False
    separator = pair["separator"]
    is_plain_integer = pair["number"].isdigit() and not pair["unit"] and not pair["out_of"]
    is_in_prose = is_plain_integer and _PROSE_AFTER.match(pair.string, pair.end())
    if name == "error" and is_plain_integer:  # As in `HTTP error 404`.
        return "=" in separator or bool(pair["quoted"])
    if pair["quoted"] or "=" in separator:
        return bool(separator.strip())
    if is_a_quality(name) or name in _SETTINGS:
        return not is_in_prose
    if ":" in separator:
        return not is_in_prose and not (separator == ":" and is_plain_integer)
    after = pair.string[pair.end() : pair.end() + 20].lstrip()
    stands_alone = before.rstrip()[-1:] in (",", "|", ";", ":") and after[:1] in ("", ",", "|", ";")
    return has_a_counter and stands_alone and separator.isspace()
