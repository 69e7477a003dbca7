"""The three methods, and the intervals at which they sample."""

import numbers
from dataclasses import dataclass

from framelane.profile import cupti, stacks
from framelane.profile.records import Method

DEFAULT_INTERVAL_US = 20_000  # In a VM, a sample's wake-ups can cost 0.2 ms: 1% of this.
MIN_INTERVAL_US = 100
MAX_INTERVAL_US = 100_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Capability:
    method: Method
    available: bool
    reason: str | None
    """Why it cannot run, and how to fix that."""
    min_interval_us: float | None
    """None for lanes, where every frame is recorded."""
    max_interval_us: float | None


def capabilities() -> list[Capability]:
    """What a profile can collect in this process. Asking starts nothing."""
    methods: list[tuple[Method, str | None, float | None, float | None]] = [
        ("lanes", None, None, None),
        ("python", stacks.WHY_UNAVAILABLE, MIN_INTERVAL_US, MAX_INTERVAL_US),
        ("gpu", cupti.why_unavailable(), MIN_INTERVAL_US, MAX_INTERVAL_US),
    ]
    return [
        Capability(
            method=method,
            available=reason is None,
            reason=reason,
            min_interval_us=shortest,
            max_interval_us=longest,
        )
        for method, reason, shortest, longest in methods
    ]


def check_interval(interval_us: object) -> float | None:
    if interval_us is None:
        return None
    if isinstance(interval_us, bool) or not isinstance(interval_us, numbers.Real):
        raise TypeError(f"the interval is a number of microseconds, not {interval_us!r}")
    if not MIN_INTERVAL_US <= float(interval_us) <= MAX_INTERVAL_US:
        raise ValueError(
            f"the interval is {MIN_INTERVAL_US} to {MAX_INTERVAL_US} microseconds, "
            f"not {interval_us}"
        )
    return float(interval_us)
