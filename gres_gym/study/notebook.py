"""A comparison as a notebook shows it."""

from gres_gym.runs.notebook import html_paragraphs, html_section
from gres_gym.study import cells, plots
from gres_gym.study.results import Comparison


def comparison_html(comparison: Comparison) -> str:
    names = list(dict.fromkeys(row.name for row in comparison.rows))
    sections = [
        html_paragraphs([cells.caption(env, rows)])
        + html_section(*cells.table(rows), env, plots.curves(env, rows, "steps", names))
        for env, rows in comparison.tasks.items()
    ]
    report = f"The full report is {comparison.dir / 'report.html'}"
    return "".join(sections) + html_paragraphs([*comparison.verdicts(), *comparison.baseline_notes(), report])
