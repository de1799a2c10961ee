"""The released home of `parse_schedule`, which lives in `gibbsvi.core.schedules`."""

from gibbsvi.core.schedules import Schedule, parse_schedule

__all__ = ["Schedule", "parse_schedule"]
