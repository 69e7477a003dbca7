"""What a worker needs of a device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from framelane.memory.source import HostSource
from framelane.serving.server.request import Request

T = TypeVar("T")
Pending = Callable[[], T]  # Waits for copies that were started, and returns what they made.
# Makes replies of results on the host. It only takes views, so their content may arrive later.
Divide = Callable[[list[HostSource]], list[Any]]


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

    def fetch(self, arrays: list[Any], divide: Divide) -> Pending[list[Any]]:
        """Start bringing results to the host, and wait until they have been computed.

        It yields the replies, which are valid until the next `fetch`.
        """

    def require_working(self) -> None:
        """After a failure. Raises DeviceError if nothing can run on this device any more."""

    def close(self) -> None: ...
