"""A call's progress: one line in a terminal or a notebook, and occasional lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from dask_stability.engine import settings
from dask_stability.engine.isolation import is_inside_a_fit

_QUIET_SECONDS = 2.0  # calls shorter than this show nothing
_REDRAW_SECONDS = 0.25  # each update of a notebook is a message to the browser
_LOG_SECONDS = 30.0  # between the lines of a log
#: Tasks end in bursts, so their pace means little until it rests on so many, and so many seconds.
_LEAST_TASKS, _LEAST_SECONDS = 4, 1.0
_BAR = "|{bar:20}| {desc}"
_OPEN = ContextVar["Progress | None"]("progress", default=None)


def notice(text: str) -> None:
    """Tell the person who is waiting, without tearing the bar."""
    tqdm.write(f"dask_stability: {text}", file=sys.stderr)


@contextmanager
def progress_line() -> Iterator["Progress"]:
    """The call's progress. All runs within the outermost such block share one line."""
    if is_inside_a_fit() or not settings.show_progress():
        yield Progress(is_shown=False)
    elif progress := _OPEN.get():
        yield progress
    else:
        token = _OPEN.set(progress := Progress(is_shown=True))
        try:
            yield progress
        finally:
            _OPEN.reset(token)
            progress.close()


class Progress:
    """Counts one kind of fit at a time, such as trial refits and then refits, over all rounds."""

    def __init__(self, *, is_shown: bool) -> None:
        self._what, self._total, self._done, self._shown = "", 0, 0, ""
        self._started = time.monotonic()
        self._due = self._started + _QUIET_SECONDS if is_shown else float("inf")
        self._n_tasks, self._cores = 0, 1
        self._paced_from = self._started, 0  # the time and the count at the end of start-up
        ipython = sys.modules.get("IPython")
        self._in_kernel = bool(ipython and hasattr(ipython.get_ipython(), "kernel"))
        self._is_log = not (self._in_kernel or (is_shown and sys.stderr.isatty()))
        self._line: Any = None  # a tqdm bar, or the handle of an IPython display

    def expect(self, what: str, *, n_more: int, n_missing: int, cores: int) -> None:
        """Begin a round. It adds ``n_more`` to the total, of which ``n_missing`` are then to do."""
        if what != self._what:
            self._show_last()
            self._what, self._total = what, 0
        self._total += n_more
        self._done, self._n_tasks, self._cores = self._total - n_missing, 0, cores

    def advance(self, count: int) -> None:
        """Note the end of a task, which made so many fits."""
        now = time.monotonic()
        self._done += count
        self._n_tasks += 1
        # Each worker's first task waits for imports and data, and one may run before they start.
        if self._n_tasks <= self._cores + 1:
            self._paced_from = now, self._done
        if now >= self._due:
            self._due = now + (_LOG_SECONDS if self._is_log else _REDRAW_SECONDS)
            self._show(self._time_left(now))

    def close(self) -> None:
        self._show_last()
        if isinstance(self._line, tqdm):
            self._line.close()

    def _time_left(self, now: float) -> str:
        seconds, n_paced = now - self._paced_from[0], self._done - self._paced_from[1]
        has_enough = self._n_tasks > self._cores + max(self._cores, _LEAST_TASKS)
        if not (has_enough and seconds >= _LEAST_SECONDS and n_paced and self._done < self._total):
            return ""
        left = seconds * (self._total - self._done) / n_paced
        return f", about {tqdm.format_interval(left)} left"

    @property
    def _count(self) -> str:
        return f"{self._done:,} of {self._total:,} {self._what}"

    def _show_last(self) -> None:
        """Whatever has been shown ends on the true count."""
        if self._shown not in ("", self._count):
            self._show("")

    def _show(self, time_left: str) -> None:
        self._shown, done, total = self._count, self._done, self._total
        elapsed = tqdm.format_interval(time.monotonic() - self._started)
        text = f"{self._count}, {elapsed} elapsed{time_left}"
        if self._is_log:
            notice(text)
        elif self._in_kernel:  # which keeps every carriage return, as an output of its own
            from IPython.display import display

            shown = {"text/plain": tqdm.format_meter(done, total, 0, prefix=text, bar_format=_BAR)}
            if self._line is None:
                self._line = display(shown, raw=True, display_id=True)
            else:
                self._line.update(shown, raw=True)
        elif self._line is None:
            self._line = tqdm(total=total, initial=done, desc=text, bar_format=_BAR)
        else:
            self._line.n, self._line.total = done, total
            self._line.set_description_str(text)
