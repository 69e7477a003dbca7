"""What remote callers are told about a model. It imports no optional package."""

from dataclasses import dataclass
from typing import Any, NamedTuple

VERSION = "1"


class Tensor(NamedTuple):
    name: str
    datatype: str  # The protocol's name for it.
    shape: tuple[int, ...]  # -1 is any length. Empty where the model states none.


class Signature(NamedTuple):
    """A function states no inputs and outputs."""

    platform: str = "python"
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Model:
    name: str
    signature: Signature
    max_batch: int | None

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": self.signature.platform,
            "inputs": [_in_metadata(tensor) for tensor in self.signature.inputs],
            "outputs": [_in_metadata(tensor) for tensor in self.signature.outputs],
        }

    def config(self) -> dict[str, Any]:
        """Triton's extension, from which its clients learn the largest batch."""
        return {
            "name": self.name,
            "platform": self.signature.platform,
            "max_batch_size": self.max_batch or 0,
            "input": [self._in_config(tensor) for tensor in self.signature.inputs],
            "output": [self._in_config(tensor) for tensor in self.signature.outputs],
        }

    def _in_config(self, tensor: Tensor) -> dict[str, Any]:
        kind = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        dims = tensor.shape[1:] if self.max_batch else tensor.shape
        return {"name": tensor.name, "data_type": f"TYPE_{kind}", "dims": list(dims)}


def _in_metadata(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
