"""Text for a person at a terminal."""

from framelane.errors import Error


def describe_error(error: Exception) -> str:
    """framelane's own messages stand alone. Others may mean little without their type."""
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def size(count: float) -> str:
    """Bytes, in the largest unit that they fill."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"
