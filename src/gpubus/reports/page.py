"""Writes a run as one self-contained HTML page, with no script and nothing to fetch."""

from collections.abc import Iterable, Mapping
from importlib.resources import files

from gpubus.model.history import History
from gpubus.reports import figures
from gpubus.reports.charts import Panel, panels
from gpubus.reports.summary import Summary
from gpubus.reports.svg import text

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(history: History, summary: Summary) -> str:
    """Return the report page of a cluster's run."""
    sections = [*map(figure, panels(history, summary)), *map(table, figures.tables(summary))]
    return document(
        figures.title(summary), figures.headline(summary), figures.warnings(summary), sections
    )


def document(
    name: str,
    headline: Mapping[str, str],
    warnings: Iterable[str],
    sections: Iterable[str],
    theme: str = "auto",
    more_style: str | None = None,
) -> str:
    """Return a whole page, in the frame that every kind of report shares.

    `sections` are HTML, from `figure` and `table`. The other arguments are text, and are escaped.
    `more_style` names a further style sheet in this package.
    """
    title = text(name)
    sheets = filter(None, ("page.css", more_style))
    style = "".join(files("gpubus.reports").joinpath(sheet).read_text() for sheet in sheets)
    notices = "".join(f'<p class="warning">{text(line)}</p>' for line in warnings)
    return (
        f'<!doctype html>\n<html lang="en" class="{text(theme)}"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>gpubus: {title}</title>\n<style>\n{style}</style></head>\n"
        f"<body><h1>{title}</h1>\n{tiles(headline)}\n{notices}\n<main>\n"
        + "\n".join(sections)
        + "\n</main></body></html>\n"
    )


def tiles(headline: Mapping[str, str]) -> str:
    """Return a row of tiles, one for each label and its value."""
    pairs = (f"<dt>{text(label)}</dt><dd>{text(value)}</dd>" for label, value in headline.items())
    return f"<dl>{''.join(f'<div>{pair}</div>' for pair in pairs)}</dl>"


def figure(panel: Panel) -> str:
    """Return a chart as a section of a page, with its title and its legend."""
    keys = "".join(f'<li class="s{n}">{text(name)}</li>' for n, name in enumerate(panel.legend))
    legend = f"<ul>{keys}</ul>" if keys else ""
    wide = ' class="wide"' if panel.wide else ""
    return f"<section{wide}><h2>{text(panel.title)}</h2>{panel.svg}{legend}</section>"


def table(cells: figures.Table) -> str:
    head = "".join(f"<th>{text(cell)}</th>" for cell in cells.header)
    rows = ("".join(f"<td>{text(cell)}</td>" for cell in row) for row in cells.rows)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<section class="wide table"><table><tr>{head}</tr>{body}</table></section>'
