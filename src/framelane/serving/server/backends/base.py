"""What a worker needs of a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from framelane.serving.server.request import Request
from framelane.serving.server.results import Result

T = TypeVar("T")
Pending = Callable[[], T]  # Waits for copies that were started, and returns what they made.


class Fetch(NamedTuple):
    replies: Pending[list[Any]]
    wait_until_computed: Callable[[], object] = lambda: None
    # Only where the result is divided already, and the function's next run cannot spoil it.
    is_computing: Callable[[], bool] | None = None


class Backend(Protocol):
    """Each worker has one, which is made and used on its thread."""

    copies_asynchronously: bool

    def anticipate(self, requests: Sequence[Request]) -> None:
        """While a batch fills. It will probably begin with these, so their copies may start."""

    def stage(self, requests: Sequence[Request], batched: bool) -> Pending[list[Any]]:
        """Start making the function's inputs: one array for each of the layout's.

        The requests have equal layouts. If `batched`, they are stacked along a new first axis, and
        otherwise there is just one. The result has to be called, even if the batch is given up, and
        the requests kept until then: before that, a copy may still use the memory at either end.
        """

    def fetch(self, result: Result) -> Fetch:
        """Start bringing it to the host. The replies are valid until the next `fetch` but one."""

    def require_working(self) -> None:
        """After a failure. Raises DeviceError if nothing can run on this device any more."""

    def close(self) -> None: ...
