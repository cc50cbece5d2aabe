"""The threads of this process: background compilation, and the limit on BLAS."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from weakref import WeakSet

import scipy.linalg  # noqa: F401  threadpoolctl only sees the libraries that are loaded
from threadpoolctl import threadpool_limits

_background_threads: WeakSet[threading.Thread] = WeakSet()


def get_core_count() -> int:
    """The number of cores that this process may use."""
    return os.process_cpu_count() or 1


def run_in_background[Result, *Arguments](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Future[Result]:
    """Start work, such as compiling, on a thread of its own. Only the future reports an error."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run)).start()
    _background_threads.add(thread)
    return future


def join_background_threads() -> None:
    """Wait for the background work, whose locks a forked process would inherit."""
    for thread in _background_threads.copy():
        thread.join()


def _release_threadpoolctl() -> None:
    """threadpoolctl ignores all other threads until the one that set a limit has left a ``with`` block."""
    with threadpool_limits(None):
        pass


class _ReferenceCountedLimit:
    """BLAS has one limit per process: the first thread to enter sets it, and the last to exit restores it."""

    def __init__(self) -> None:
        self._lock, self._reference_count, self._cleanup = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._cleanup.callback(threadpool_limits(1, user_api="blas").restore_original_limits)
                _release_threadpoolctl()
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._cleanup.close()
                    _release_threadpoolctl()


limit_blas_threads = _ReferenceCountedLimit()
"""A context in which BLAS uses one thread, so that its rounding is the same on any number of cores."""
