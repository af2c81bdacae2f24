"""Measures the time that counts against a run's budget."""

import time

from charrnn.backends.base import compile_times


class Clock:
    """A lap timer that excludes kernel compilation and suspension by Ctrl-Z.

    The monotonic clock itself excludes system sleep. The first lap begins at `start_time`, or now.
    """

    def __init__(self, start_time: float | None = None) -> None:
        self._wall_time = time.monotonic() if start_time is None else start_time
        self._cpu_time: float | None = None  # None in the first lap, so waiting for a pipe counts
        self._compile_time = sum(compile_times)

    def get_lap_seconds(self) -> float:
        """Return the duration of the current lap so far."""
        return self._compute_seconds(time.monotonic(), time.process_time(), sum(compile_times))

    def end_lap(self) -> float:
        """Return the duration of the current lap, and start the next."""
        # Each clock is read once, so that no time falls between two laps.
        times = time.monotonic(), time.process_time(), sum(compile_times)
        seconds = self._compute_seconds(*times)
        self._wall_time, self._cpu_time, self._compile_time = times
        return seconds

    def _compute_seconds(self, wall_time: float, cpu_time: float, compile_time: float) -> float:
        seconds = max(0.0, wall_time - self._wall_time - (compile_time - self._compile_time))
        # Wall time far above CPU time means that the process was suspended.
        if self._cpu_time is not None and seconds > 0.5 + 20 * (cpu_time - self._cpu_time):
            return cpu_time - self._cpu_time
        return seconds
