"""How a comparison's numbers are spelled, in the terminal and on the page alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `train` prints numbers too, and must not wait for SciPy.
    from gres_gym.study.results import Row
    from gres_gym.study.statistics import Interval


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def count(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.0f}"


def with_interval(value: float, interval: Interval | None) -> str:
    return number(value) + (f" [{number(interval[0])}, {number(interval[1])}]" if interval else "")


def cells(row: Row) -> dict[str, str]:
    """A row of the main table, by heading."""
    table = {"algorithm": row.name, "return, IQM [95%]": with_interval(row.iqm_return, row.interval)}
    if row.threshold is not None:
        table["reached"] = f"{row.reached}/{row.seeds}"
        table["steps to it"] = "never" if row.threshold_steps is None else count(row.threshold_steps)
        table["seconds to it"] = "never" if row.threshold_seconds is None else number(row.threshold_seconds)
    where = (
        row.backend
        + (f", {row.device}" if row.device != "cpu" else "")
        + (f" ×{row.workers}" if row.workers > 1 else "")
    )
    return table | {
        "steps": count(row.steps),
        "seconds": number(row.train_seconds),
        "seeds": str(row.seeds),
        "back end": where,
        "preset": "tuned" if row.preset else "none",
    }


def table(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Headings and lines for one task."""
    lines = [cells(row) for row in rows]
    fullest = max(lines, key=len)
    headings = list(fullest)
    return headings, [[line.get(heading, "–") for heading in headings] for line in lines]


def caption(env: str, rows: list[Row]) -> str:
    thresholds = sorted({row.threshold for row in rows if row.threshold is not None})
    return env + (f", threshold {' or '.join(f'{x:g}' for x in thresholds)}" if thresholds else "")
