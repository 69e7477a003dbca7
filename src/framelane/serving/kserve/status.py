"""How a remote request fails."""

import enum


class Status(enum.Enum):
    """HTTP's status, and the name of gRPC's."""

    INVALID = 400, "INVALID_ARGUMENT"
    UNAUTHENTICATED = 401, "UNAUTHENTICATED"
    FORBIDDEN = 403, "PERMISSION_DENIED"
    NOT_FOUND = 404, "NOT_FOUND"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED"
    OVERLOADED = 429, "RESOURCE_EXHAUSTED"
    INTERNAL = 500, "INTERNAL"
    UNAVAILABLE = 503, "UNAVAILABLE"
    EXPIRED = 504, "DEADLINE_EXCEEDED"


class Refusal(Exception):
    """Its message goes to the remote caller, so it says nothing about this machine."""

    def __init__(self, message: str, status: Status = Status.INVALID) -> None:
        super().__init__(message[:1000])  # It may quote the request, and travels in a header.
        self.status = status


def too_large(limit: int) -> Refusal:
    return Refusal(f"a request may have at most {limit >> 20} MiB", Status.TOO_LARGE)
