"""The limit on the work of a pilot fit. It counts factorizations and reads no clock, so the fit is deterministic."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

from concept_bayes.approximation.errors import PilotBudgetError
from concept_bayes.progress import report_progress

_OPTIONAL_FRACTION = 0.5  # of the limit; the rest is reserved for the work without which there is no fit


class FactorizationBudget:
    """Counts the factorizations of every `ConditionalGaussian` inside `activate`.

    Parameters
    ----------
    limit : int, optional
        The largest count. By default there is none.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.count = limit, 0

    @contextmanager
    def activate(self) -> Generator[None]:
        """Count the factorizations of this thread, and raise `PilotBudgetError` in place of one above the limit."""
        token = _active_budget.set(self)
        try:
            yield
        finally:
            _active_budget.reset(token)


_active_budget: ContextVar[FactorizationBudget | None] = ContextVar("active_budget", default=None)


def charge_factorizations(count: int = 1) -> None:
    """Record ``count`` factorizations that are about to run. Outside a pilot fit, this does nothing."""
    if (budget := _active_budget.get()) is None:
        return
    if budget.limit is not None and budget.count + count > budget.limit:
        raise PilotBudgetError(f"The pilot fit needs more than max_factorizations={budget.limit:,}.")
    budget.count += count
    report_progress()


def limit_optional_work(count: int, fraction: float = _OPTIONAL_FRACTION) -> int:
    """The part of ``count`` optional factorizations that keeps the total within ``fraction`` of the active limit."""
    if (budget := _active_budget.get()) is None or budget.limit is None:
        return count
    return max(0, min(count, int(fraction * budget.limit) - budget.count))


def can_afford(count: int = 1) -> bool:
    """Whether `limit_optional_work` allows all ``count`` factorizations."""
    return limit_optional_work(count) == count
