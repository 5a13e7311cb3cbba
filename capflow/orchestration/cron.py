"""Whether a schedule means what it seems to say."""

import calendar
from zoneinfo import ZoneInfo

import dagster as dg

from capflow.config.settings import Settings
from capflow.errors import UsageError

# Each field's unit, and how many of it there are before the count starts again.
_FIELDS = (("minutes", 60), ("hours", 24), ("days", 31), ("months", 12), ("weekdays", 7))
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_LEAP_YEAR = 2000


def check_schedule(settings: Settings) -> None:
    schedule = settings.schedule or ""
    try:
        ZoneInfo(settings.timezone)
    except (KeyError, ValueError, OSError):
        raise UsageError(f"timezone is {settings.timezone!r}; use a name such as UTC or Europe/Paris") from None
    if fault := _fault_in(schedule):
        raise UsageError(f"schedule is {schedule!r}; {fault}")


def _fault_in(schedule: str) -> str | None:
    fields = schedule.lower().split()
    if len(fields) == len(_FIELDS):
        for text, (unit, count) in zip(fields, _FIELDS, strict=True):
            steps = [part.partition("/")[2] for part in text.split(",")]
            if any(step.isdecimal() and int(step) > count for step in steps):
                return f"cron counts {unit} only up to {count} and then starts again, so give a smaller step"
        if _never_comes(fields[2], fields[3]):
            return "none of its months has that day"
    try:
        dg.ScheduleDefinition(job_name="any", cron_schedule=schedule)
    except dg.DagsterInvalidDefinitionError:
        return 'give five cron fields, such as "0 2 * * *" for 02:00 each day'
    return None


def _never_comes(days: str, months: str) -> bool:
    for number, name in enumerate(_MONTHS, 1):
        months = months.replace(name, str(number))
    try:
        longest = max(calendar.monthrange(_LEAP_YEAR, month)[1] for month in _values(months, 12))
        return longest < min(_values(days, 31)) <= 31
    except ValueError:
        # Such as L for the last day. Dagster judges these.
        return False


def _values(field: str, highest: int) -> list[int]:
    """`2,5-11/3` gives 2, 5, 8 and 11."""
    values: list[int] = []
    for part in field.split(","):
        span, _, step = part.partition("/")
        first, _, last = ("1-" + str(highest) if span == "*" else span).partition("-")
        values += range(int(first), int(last or (highest if step else first)) + 1, int(step or 1))
    return values
