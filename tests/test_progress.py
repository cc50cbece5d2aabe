"""The progress display, and what it leaves behind."""

import io
import threading

import pytest

from concept_bayes import progress
from concept_bayes.progress import display_progress, report_draws, report_progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def wait_for_text(self, text):
        with self.changed:
            assert self.changed.wait_for(lambda: text in self.getvalue(), timeout=60), self.getvalue()

    def get_visible_text(self):
        line = ""
        for segment in self.getvalue().split("\r"):
            line = segment + line[len(segment) :]
        return line.strip(" ")


def attach_terminal(monkeypatch):
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    return terminal


def test_display_refreshes_while_calling_thread_is_blocked(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with display_progress(True):
        report_progress("fitting")
        for _ in range(3):
            report_progress()
        terminal.wait_for_text("fitting: 3 evaluations [")
        terminal.wait_for_text("[00:01]")
        report_progress("sampling")
        report_draws(0, 80)
        report_draws(20, 80)
        terminal.wait_for_text("20/80 draws")
        report_draws(80, 80)
    assert terminal.get_visible_text().startswith("sampling: 100%")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_error_leaves_no_thread_and_no_line(error, monkeypatch):
    terminal, threads = attach_terminal(monkeypatch), set(threading.enumerate())
    with pytest.raises(error), display_progress(True):
        report_progress("fitting")
        terminal.wait_for_text("fitting")
        raise error
    assert set(threading.enumerate()) <= threads
    assert terminal.get_visible_text() == ""


def test_disabled_display_writes_nothing(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with display_progress(False):
        report_progress("fitting")
        report_progress()
        report_draws(1, 2)
    assert terminal.getvalue() == ""
