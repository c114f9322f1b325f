"""Showing progress on stderr or in a notebook: one line that is kept up to date, or plain lines for a pipe."""

import html
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gres_gym.formatting import count, number

_PLAIN_LINE_SECONDS, _REDRAW_SECONDS = 5.0, 0.1


class Display:
    """Shows nothing. Its subclasses write `show` and `log`."""

    interval = float("inf")

    def __init__(self) -> None:
        self._due = 0.0 if self.interval < float("inf") else self.interval
        self._first: tuple[float, float] | None = None

    def show(self, text: str, fraction: float | None = None) -> None:
        """Say what is going on now."""

    def log(self, text: str) -> None:
        """Add a line that stays."""

    def stage(self, text: str, fraction: float) -> None:
        """`show`, but not worth a line of its own in a pipe."""
        if self.interval < _PLAIN_LINE_SECONDS:
            self.show(text, fraction)

    def training(self, steps: int, seconds: float, fraction: float, mean_return: float | None) -> None:
        if (clock := time.monotonic()) < self._due:
            return
        self._due, self._first = clock + self.interval, self._first or (clock, fraction)
        parts = [f"{count(steps)} steps", f"{count(steps / seconds)} steps/s"]
        parts += [] if mean_return is None else [f"return {number(mean_return)}"]
        if 1 > fraction > self._first[1]:
            left = (clock - self._first[0]) * (1 - fraction) / (fraction - self._first[1])
            parts.append(f"{max(left, 1):.0f} s left")
        self.show(", ".join(parts), fraction)

    def evaluating(self, steps: int, fraction: float) -> None:
        """Training pauses, for a time that is not known."""
        self.stage(f"{count(steps)} steps, evaluating the policy", fraction)
        self._due = 0.0 if self.interval < _PLAIN_LINE_SECONDS else self._due


class _PlainLines(Display):
    interval = _PLAIN_LINE_SECONDS

    def show(self, text: str, fraction: float | None = None) -> None:
        self.log(text)

    def log(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class _Terminal(Display):
    interval = _REDRAW_SECONDS

    def __init__(self, bar: Any) -> None:
        super().__init__()
        self._bar, self._task = bar, bar.add_task("starting; the very first run compiles for a few seconds", total=None)

    def show(self, text: str, fraction: float | None = None) -> None:
        self._bar.update(self._task, total=1.0, completed=min(fraction or 0, 0.999), description=text)

    def log(self, text: str) -> None:
        self._bar.console.print(text, style="dim", soft_wrap=True)


class _Notebook(Display):
    interval = 5 * _REDRAW_SECONDS

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._handle = sys.modules["IPython.display"].display({"text/plain": "starting"}, raw=True, display_id=True)

    def show(self, text: str, fraction: float | None = None) -> None:
        bar = "" if fraction is None else f'<progress value="{fraction:.3f}"></progress> '
        page = "".join(f"<div>{html.escape(line)}</div>" for line in self._lines) + bar + html.escape(text)
        self._handle.update({"text/html": page, "text/plain": text}, raw=True)

    def log(self, text: str) -> None:
        self._lines = [*self._lines[-4:], text]


@contextmanager
def open_display(progress: bool | None) -> Iterator[Display]:
    """None shows progress in a terminal or a notebook, True in a pipe too, and False nowhere."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if progress is not False and hasattr(shell, "kernel"):
        notebook = _Notebook()
        try:
            yield notebook
        except BaseException:
            notebook.show("stopped")
            raise
        notebook.show("done", 1.0)
    elif progress is not False and sys.stderr and sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        # Markup is off so that users' names stay text.
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        columns = bars.SpinnerColumn(), bars.BarColumn(16), bars.TextColumn("{task.description}", markup=False)
        options = {"transient": True, "refresh_per_second": 5, "redirect_stdout": bool(sys.stdout.isatty())}
        with bars.Progress(*columns, console=console, **options) as bar:  # type: ignore[arg-type]
            yield _Terminal(bar)
    else:
        yield _PlainLines() if progress else Display()
