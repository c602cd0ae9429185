"""Renders a timeline as HTML that needs no script and no other file."""

import bisect
import functools
import html
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from importlib import resources

import jinja2

from .._text import counted, printable
from .timeline import Row, Timeline
from .totals import Account, dollars, duration

_DOCUMENT = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>{style}</head>
<body class="fa-page">{body}</body></html>
"""


@functools.cache
def style() -> str:
    return f"<style>{resources.files(__package__).joinpath('report.css').read_text('utf-8')}</style>"


def new_environment(loader: jinja2.BaseLoader | None = None) -> jinja2.Environment:
    """Set up Jinja so that users' text stays text, and figures read the same in the report and in the console."""
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_invisible,
    )
    environment.filters |= {"dollars": dollars, "duration": duration, "count": "{:,}".format, "counted": counted}
    return environment


@functools.cache
def _template() -> jinja2.Template:
    return new_environment().from_string(resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8"))


def _escape_invisible(value: object) -> object:
    """Show control characters, direction overrides and lone surrogates as escape sequences."""
    if type(value) is not str or value.isprintable():
        return value
    return "\n".join(printable(line.expandtabs(4)) for line in value.replace("\r\n", "\n").split("\n"))


def fragment(timeline: Timeline, status: str | None = None) -> str:
    rows = list(timeline.rows())
    steps = [row for _, row in rows if row.kind in ("turn", "tool", "approval")]
    at, busy = _time_axis(steps)

    def bar(row: Row) -> str:
        left, right = (100 * at(moment) / (busy or 1) for moment in (row.start, row.start + row.seconds))
        return f"left:{min(left, 99.4):.1f}%;width:{right - left:.1f}%"

    return _template().render(
        run=timeline,
        status=status or timeline.root.status or "finished",
        started=datetime.fromtimestamp(timeline.root.start, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        rows=rows,
        files=_changed_files([timeline.root, *(row for _, row in rows)]),
        account=(account := Account(timeline)),
        cost=lambda row: account.costs.get(id(row)),
        bar=bar,
        busy=busy,
    )


def document(timeline: Timeline, status: str) -> str:
    title = html.escape(printable(f"{timeline.root.title} · {timeline.run_id}"))
    return _DOCUMENT.format(title=title, style=style(), body=fragment(timeline, status))


def _changed_files(rows: Iterable[Row]) -> list[str]:
    return sorted({name for row in rows for name in row.parts.get("Files", "").splitlines()})


def _time_axis(steps: Iterable[Row]) -> tuple[Callable[[float], float], float]:
    """Build a time axis without the gaps in which no step ran, such as a night between two attempts.

    Return a function from a timestamp to its position on that axis, and the axis's length in seconds.
    """
    starts: list[float] = []
    before: list[float] = []
    busy = end = 0.0
    for row in sorted(steps, key=lambda row: row.start):
        if row.start > end:
            starts.append(end := row.start)
            before.append(busy)
        busy += max(row.start + row.seconds - end, 0)
        end = max(end, row.start + row.seconds)

    def at(moment: float) -> float:
        stretch = bisect.bisect_right(starts, moment) - 1
        return min(before[stretch] + moment - starts[stretch], busy) if stretch >= 0 else 0

    return at, busy
