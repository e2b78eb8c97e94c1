"""Shows how far a long call has come: a bar on a terminal, and a few log lines elsewhere."""

import datetime
import logging
import shutil
import sys
import time
from collections.abc import Callable

import tensorflow as tf

from estimator_heads.hooks import Coordinator, RunContext, RunValues, Session
from estimator_heads.type_aliases import Hook

QUIET_SECONDS = 1.0
"""Work that ends sooner draws no bar."""

BAR_SECONDS, LOG_SECONDS = 0.2, 30.0
_BAR_WIDTH = 20
_CLEAR_TO_THE_END = "\x1b[K"
# A character in the last column makes any other output start a new line, while "\r" stays on this.
_FILL_THE_LAST_COLUMN = "\x1b[999C "


class ShowProgress(Hook):  # type: ignore[misc]
    """Reports the steps so far, their speed and, if their total is known, the time left.

    Args:
        activity: Starts the line, such as `"Training"`.
        limit: From the count at the start, the count at which the work ends, if that is known.
        counter: A tensor that counts the steps. Without one, each run is a step.
    """

    def __init__(
        self, activity: str, limit: Callable[[int], int | None], counter: tf.Variable | None = None
    ) -> None:
        self._activity, self._limit_from, self._counter = activity, limit, counter
        self._is_on_a_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._runs, self._has_shown = 0, False

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        self._first_count, self._began = self._count(session), time.monotonic()
        self._limit = self._limit_from(self._first_count)
        self._next_time = self._began + (QUIET_SECONDS if self._is_on_a_terminal else LOG_SECONDS)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._runs += 1
        if (now := time.monotonic()) >= self._next_time:
            self._next_time = now + (BAR_SECONDS if self._is_on_a_terminal else LOG_SECONDS)
            self._show(self._count(run_context.session), is_last=False)

    def end(self, session: Session) -> None:
        if self._has_shown:
            self._show(self._count(session), is_last=True)

    def _count(self, session: Session) -> int:
        return self._runs if self._counter is None else int(session.run(self._counter))

    def _show(self, count: int, is_last: bool) -> None:
        self._has_shown = True
        seconds, limit = time.monotonic() - self._began, self._limit
        if is_last or (limit and count > limit):  # The work may end early, or overshoot.
            limit = count
        speed = (count - self._first_count) / seconds
        parts = [f"{count:,}/{limit:,} steps" if limit else f"{count:,} steps"]
        parts.append(f"{speed:,.0f} steps/s" if speed >= 100 else f"{speed:.3g} steps/s")
        if is_last:
            parts.append(f"done in {_clock(seconds)}")
        elif limit and speed:
            parts.append(f"{_clock((limit - count) / speed)} left")
        if not self._is_on_a_terminal:
            _log(f"{self._activity}: {', '.join(parts)}")
            return
        bar = _bar(count - self._first_count, limit - self._first_count) if limit else ""
        line = f"{self._activity} {bar}{', '.join(parts)}"[: shutil.get_terminal_size().columns - 1]
        end = "\n" if is_last else _FILL_THE_LAST_COLUMN
        print(f"\r{line}{_CLEAR_TO_THE_END}", end=end, file=sys.stderr, flush=True)


def _bar(done: int, total: int) -> str:
    filled = _BAR_WIDTH * done // max(total, 1)
    return f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] "


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _log(line: str) -> None:
    """TensorFlow's log hides INFO by default. These lines show unless the program set a level."""
    logger = tf.get_logger().getChild("progress")
    logger.setLevel(tf.get_logger().level or logging.INFO)
    logger.info("%s", line)
