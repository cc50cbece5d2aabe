"""The progress display of a run: its phase, a count, and a clock that moves while the calling thread is busy."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_REFRESH_SECONDS = 0.5


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's own thread would outlive the bar.


class _ProgressDisplay:
    """The run only assigns attributes, and `refresh` reads them."""

    def __init__(self) -> None:
        self.phase, self.evaluation_count = "starting", 0
        self.draw_counts: tuple[int, int] | None = None
        self.start_time = time.monotonic()
        self.rate_origin = self.start_time, 0  # the time and the draw count from which the rate is measured
        self.bar = _Bar(desc=self.phase, bar_format="{desc} [00:00]", leave=False)

    def refresh(self) -> None:
        now, bar = time.monotonic(), self.bar
        clock = bar.format_interval(now - self.start_time)
        if self.draw_counts is None:
            count = f": {self.evaluation_count:,} evaluations" if self.evaluation_count else ""
            bar.bar_format = f"{{desc}}{count} [{clock}]"
        else:
            (bar.n, bar.total), (origin_time, origin_count) = self.draw_counts, self.rate_origin
            if origin_count < bar.n < bar.total:
                remaining_seconds = (now - origin_time) * (bar.total - bar.n) / (bar.n - origin_count)
                clock += f"<{bar.format_interval(remaining_seconds)}"
            bar.bar_format = f"{{l_bar}}{{bar}}| {{n_fmt}}/{{total_fmt}} draws [{clock}]"
        bar.set_description_str(self.phase)

    def refresh_until(self, stop: threading.Event) -> None:
        while not stop.wait(_REFRESH_SECONDS):
            self.refresh()


_display: ContextVar[_ProgressDisplay | None] = ContextVar("progress_display", default=None)


@contextmanager
def display_progress(is_enabled: bool) -> Iterator[None]:
    """Show on standard error what this thread reports. The line is erased if the block raises."""
    if not is_enabled:
        yield
        return
    display, stop = _ProgressDisplay(), threading.Event()
    ticker = threading.Thread(target=display.refresh_until, args=(stop,), name="progress", daemon=True)
    with display.bar, _display.set(display):
        try:
            ticker.start()
            yield
        finally:
            stop.set()
            if ticker.is_alive():
                ticker.join()
        display.refresh()
        display.bar.leave = True


def report_progress(phase: str | None = None) -> None:
    """Begin ``phase`` or, without one, count one evaluation in the current phase."""
    if (display := _display.get()) is None:
        return
    if phase is None:
        display.evaluation_count += 1
    elif phase != display.phase:
        display.phase, display.evaluation_count = phase, 0


def report_draws(completed_count: int, total_count: int) -> None:
    """Show a bar of the iterations over all chains."""
    if (display := _display.get()) is None:
        return
    if display.draw_counts is None:
        display.rate_origin = time.monotonic(), completed_count
    display.draw_counts = completed_count, total_count
