"""Text that several layers make alike."""

import re
import unicodedata

# Controls, format marks that reorder text, bytes that were no UTF-8, and line breaks.
_ESCAPED_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# Many cameras take one as in rtsp://host/user=admin&password=x&channel=1.
_PASSWORD_IN_PATH = re.compile(r"(?:(?<=password=)|(?<=passwd=)|(?<=pwd=))[^&\s]+", re.IGNORECASE)


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out, as in `\\x1b`."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _ESCAPED_CATEGORIES
        else character
        for character in text
    )


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def long_duration(seconds: float) -> str:
    for length, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s"


def without_secrets(text: str) -> str:
    """A URL without its password and query, since messages end up in logs. Other text stays."""
    scheme, separator, rest = text.partition("://")
    place, _, query = rest.partition("?")
    if "@" in query:  # The question mark may be part of a password.
        place = "..."
    return scheme + separator + _PASSWORD_IN_PATH.sub("...", place.rpartition("@")[2])


def storable(text: str) -> str:
    """Names of files and arguments may hold bytes that are no UTF-8."""
    return text.encode(errors="backslashreplace").decode()
