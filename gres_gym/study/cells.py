"""How a comparison's numbers are spelled, in the terminal and on the page alike."""

from gres_gym.formatting import count, number
from gres_gym.study.results import Row
from gres_gym.study.statistics import Interval


def with_interval(value: float, interval: Interval | None) -> str:
    return number(value) + (f" [{number(interval[0])}, {number(interval[1])}]" if interval else "")


def cells(row: Row) -> dict[str, str]:
    """A row of the main table, by heading."""
    table = {"algorithm": row.name, "return, IQM [95%]": with_interval(row.iqm_return, row.interval)}
    if row.standard_error is not None:
        table["run's SE"] = number(row.standard_error)
    if row.threshold is not None:
        table["reached"] = f"{row.reached}/{row.seeds}"
        table["steps to it"] = "never" if row.threshold_steps is None else count(row.threshold_steps)
        table["seconds to it"] = "never" if row.threshold_seconds is None else number(row.threshold_seconds)
    if row.mean_length is not None:
        table |= {"length": number(row.mean_length), "terminated": f"{row.termination_rate:.0%}"}
    if row.success_rate is not None:
        table["success"] = f"{row.success_rate:.0%}"
    if row.dropped_episodes:
        table["dropped"] = count(row.dropped_episodes)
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
    headings = list(dict.fromkeys(heading for line in sorted(lines, key=len, reverse=True) for heading in line))
    return headings, [[line.get(heading, "–") for heading in headings] for line in lines]


def caption(env: str, rows: list[Row]) -> str:
    thresholds = sorted({row.threshold for row in rows if row.threshold is not None})
    return env + (f", threshold {' or '.join(f'{x:g}' for x in thresholds)}" if thresholds else "")
