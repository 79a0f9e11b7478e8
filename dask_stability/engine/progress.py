"""One progress display per run: a bar in terminals and notebooks, plain lines in a log."""

import sys
import time

from tqdm import tqdm

from dask_stability.engine import settings
from dask_stability.engine.isolation import is_inside_a_fit

_QUIET_SECONDS = 2.0  # runs shorter than this show nothing
_LOG_SECONDS = 30.0  # between the lines of a log


def notice(text: str) -> None:
    """Tell the person who is waiting, without tearing the bar."""
    tqdm.write(f"dask_stability: {text}", file=sys.stderr)


class Progress:
    """Counts refits. The time left rests on this call's pace, not on resumed work."""

    def __init__(self, *, total: int, done: int, what: str = "refits") -> None:
        self.total, self.done, self.resumed, self.what = total, done, done, what
        self.started = time.monotonic()
        self.next_line = _QUIET_SECONDS
        shown = settings.show_progress() and not is_inside_a_fit()
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.logs = shown and not live
        self.bar = None
        if shown and live:
            self.bar = tqdm(
                total=total,
                initial=done,
                desc=what.capitalize(),
                unit="",
                delay=_QUIET_SECONDS,
                smoothing=0,
            )

    def advance(self, count: int) -> None:
        self.done += count
        if self.bar is not None:
            self.bar.update(count)
        elapsed = time.monotonic() - self.started
        has_spoken = self.next_line > _QUIET_SECONDS
        is_due = elapsed > self.next_line or (has_spoken and self.done == self.total)
        if self.logs and count and is_due:
            self.next_line = elapsed + _LOG_SECONDS
            left = elapsed * (self.total - self.done) / (self.done - self.resumed)
            notice(
                f"{self.done:,} of {self.total:,} {self.what}, "
                f"{tqdm.format_interval(elapsed)} elapsed, {tqdm.format_interval(left)} left"
            )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
