"""The errors, chosen by what the caller does next. Wrong arguments are ValueError or TypeError."""


class Error(Exception):
    """The base of every framelane error."""


class Timeout(Error, TimeoutError):
    """The time ran out. A lane lost nothing. A server may still finish a call that it has begun."""


class EndOfStream(Error):
    """The writer closed the lane, and every frame has been read."""


class PeerDied(Error):
    """The other end crashed or was killed."""


class Closed(Error):
    """This object was closed or released, or belongs to the process that this one forked from."""


class NameInUse(Error):
    """A live process already has this address."""


class AccessDenied(Error):
    """The other end, or its folder, belongs to a user who is not admitted."""


class LimitExceeded(Error):
    """Memory, descriptors or one of framelane's stated limits ran out."""


class DeviceError(Error):
    """The GPU is missing or has failed."""


class ProtocolError(Error):
    """The other end broke the protocol, or speaks another version of it."""


class RemoteError(Error):
    """The server's function failed on this call.

    `type_name` is that of its exception, such as "ValueError", and `traceback` the server's text.
    """

    def __init__(self, message: str, traceback: str = "", type_name: str = "") -> None:
        super().__init__(f"{message}\n\n{traceback}".rstrip())
        self._message = message
        self.traceback = traceback
        self.type_name = type_name


class ServerStopped(Error):
    """The server has stopped, and did not run this call."""
