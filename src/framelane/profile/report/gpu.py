"""GPU samples, added up by kernel, source line, instruction or stall reason."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from framelane.profile.records import Chunk, PcCount
from framelane.profile.report.words import ratio

# What AMD and NVIDIA call a sample that was not stalled.
_ISSUING = {"", "issued", "selected"}


@dataclass(frozen=True)
class Spot:
    name: str
    samples: int
    share: float
    """Of all GPU samples."""
    stall: str
    """Its commonest stall reason, or "" if none is known."""
    stall_share: float


def spots(chunks: Sequence[Chunk], name: Callable[[PcCount], str]) -> list[Spot]:
    """Hottest first, without the samples for which `name` is empty."""
    stalls: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for chunk in chunks:
        for pc in chunk.pcs:
            stalls[name(pc)][pc.stall] += pc.samples
    everything = sum(counts.total() for counts in stalls.values())
    stalls.pop("", None)
    found = []
    for spot, counts in stalls.items():
        samples = counts.total()
        reasons = (pair for pair in counts.most_common() if pair[0] not in _ISSUING)
        stall, stalled = next(reasons, ("", 0))
        found.append(
            Spot(spot, samples, ratio(samples, everything), stall, ratio(stalled, samples))
        )
    return sorted(found, key=lambda spot: (-spot.samples, spot.name))


def kernel(pc: PcCount) -> str:
    return pc.kernel


def source_line(pc: PcCount) -> str:
    return f"{pc.file}:{pc.line}" if pc.file and pc.line is not None else pc.file


def instruction(pc: PcCount) -> str:
    """With no offset, only its source line tells an instruction from its like."""
    if pc.offset is None and not pc.instruction:  # The sum of a kernel's colder instructions.
        return ""
    place = pc.kernel if pc.offset is None else f"{pc.kernel}+{pc.offset:#x}"
    line = source_line(pc).rpartition("/")[2]
    name = " in ".join(filter(None, [pc.instruction, place]))
    return f"{name} at {line}" if name and line else name


def stall_reason(pc: PcCount) -> str:
    return pc.stall
