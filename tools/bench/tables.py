"""Printing figures as Markdown tables."""

import statistics
from collections.abc import Iterable


def spread(values: Iterable[float], digits: int = 1) -> str:
    found = sorted(values)
    middle, low, high = (f"{value:,.{digits}f}" for value in (statistics.median(found), found[0], found[-1]))
    return middle if len(found) == 1 else f"{middle} ({low} to {high})"


def table(*headings: str) -> None:
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
