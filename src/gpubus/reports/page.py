"""One self-contained HTML page about a run: no script, and nothing fetched."""

from importlib.resources import files

from gpubus.model.history import History
from gpubus.reports import figures
from gpubus.reports.charts import Panel, panels
from gpubus.reports.summary import Summary
from gpubus.reports.svg import text

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(history: History, summary: Summary) -> str:
    title = text(figures.title(summary))
    style = files("gpubus.reports").joinpath("page.css").read_text()
    tiles = "".join(
        f"<div><dt>{text(label)}</dt><dd>{text(value)}</dd></div>"
        for label, value in figures.headline(summary).items()
    )
    warnings = "".join(f'<p class="warning">{text(line)}</p>' for line in figures.warnings(summary))
    sections = [*map(_figure, panels(history, summary)), *map(_table, figures.tables(summary))]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>gpubus: {title}</title>\n<style>\n{style}</style></head>\n"
        f"<body><h1>{title}</h1>\n<dl>{tiles}</dl>\n{warnings}\n<main>\n"
        + "\n".join(sections)
        + "\n</main></body></html>\n"
    )


def _figure(panel: Panel) -> str:
    keys = "".join(f'<li class="s{n}">{text(name)}</li>' for n, name in enumerate(panel.legend))
    legend = f"<ul>{keys}</ul>" if keys else ""
    wide = ' class="wide"' if panel.wide else ""
    return f"<section{wide}><h2>{text(panel.title)}</h2>{panel.svg}{legend}</section>"


def _table(table: figures.Table) -> str:
    head = "".join(f"<th>{text(cell)}</th>" for cell in table.header)
    rows = ("".join(f"<td>{text(cell)}</td>" for cell in row) for row in table.rows)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<section class="wide table"><table><tr>{head}</tr>{body}</table></section>'
