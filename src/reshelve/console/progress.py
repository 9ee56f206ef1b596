"""Progress reporting on standard error."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from reshelve.console.formatting import escape_control_characters

logger = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 60.0


def format_size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if byte_count < 999.95 or unit == "TB":
            break
        byte_count /= 1000
    return f"{byte_count:,.0f} B" if unit == "B" else f"{byte_count:,.1f} {unit}"


class Step:
    """Counts the completed items and bytes of one step, without displaying them."""

    #: For time estimates, opening a file costs as much as transferring this many bytes.
    BYTES_PER_ITEM = 50_000

    def __init__(self, label: str, item_count: int | None, byte_count: int) -> None:
        self.label, self.item_count, self.byte_count = label, item_count, byte_count
        self.completed_items = self.completed_bytes = 0
        self.start_time = time.monotonic()

    def advance(self, item_count: int, byte_count: int = 0) -> None:
        self.completed_items += item_count
        self.completed_bytes += byte_count
        self.update_display()

    def update_display(self) -> None:
        pass

    def close(self) -> None:
        pass

    @property
    def fraction_done(self) -> float | None:
        if not self.item_count:
            return None
        completed_cost = self.completed_items * self.BYTES_PER_ITEM + self.completed_bytes
        return completed_cost / (self.item_count * self.BYTES_PER_ITEM + self.byte_count)

    def format_statistics(self) -> str:
        elapsed_seconds = max(time.monotonic() - self.start_time, 1e-6)
        parts = [
            f"{self.completed_items:,}" + (f" of {self.item_count:,}" if self.item_count else "")
        ]
        parts.append(f"{self.completed_items / elapsed_seconds:,.0f}/s")
        if self.byte_count:
            parts.append(f"{format_size(self.completed_bytes / elapsed_seconds)}/s")
        if (fraction := self.fraction_done) and fraction < 1:
            parts.append(
                f"{timedelta(seconds=round(elapsed_seconds / fraction - elapsed_seconds))} left"
            )
        return ", ".join(parts)


class LineStep(Step):
    """For redirected output: prints a line every `INTERVAL_SECONDS` and on completion."""

    INTERVAL_SECONDS = 30
    _reported_intervals = 0

    def update_display(self) -> None:
        if time.monotonic() - self.start_time > self.INTERVAL_SECONDS * (
            self._reported_intervals + 1
        ):
            self._reported_intervals = int(
                (time.monotonic() - self.start_time) / self.INTERVAL_SECONDS
            )
            self.close()

    def close(self) -> None:
        with suppress(OSError):
            print(
                escape_control_characters(f"{self.label}: {self.format_statistics()}"),
                file=sys.stderr,
                flush=True,
            )


class BarStep(Step):
    def __init__(self, label: str, item_count: int | None, byte_count: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        super().__init__(label, item_count, byte_count)
        self._bar = Progress(
            TextColumn("{task.description:<12}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[figures]}"),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(
            escape_control_characters(label), total=1 if item_count else None, figures=""
        )
        self._bar.start()

    def update_display(self) -> None:
        self._bar.update(self._task, completed=self.fraction_done, figures=self.format_statistics())

    def close(self) -> None:
        if not self.item_count:
            self._bar.update(self._task, total=1, completed=1)
        self._bar.stop()


class Progress:
    def __init__(self, is_visible: bool = False) -> None:
        is_visible = is_visible and sys.stderr is not None
        self._step_class = Step if not is_visible else BarStep if sys.stderr.isatty() else LineStep

    @contextmanager
    def track_step(
        self, label: str, item_count: int | None = None, byte_count: int = 0
    ) -> Iterator[Step]:
        """Yield a `Step` with totals `item_count` and `byte_count`, and log its statistics."""
        step, finished = self._step_class(label, item_count, byte_count), threading.Event()
        if logger.isEnabledFor(logging.INFO):
            threading.Thread(target=_log_progress, args=(step, finished), daemon=True).start()
        try:
            yield step
        finally:
            finished.set()
            step.close()
            logger.info("%s: %s", label, step.format_statistics())


def _log_progress(step: Step, finished: threading.Event) -> None:
    """Log the statistics of `step` periodically, so that a stall shows as a constant count."""
    while not finished.wait(LOG_INTERVAL_SECONDS):
        logger.info("%s: %s", step.label, step.format_statistics())
