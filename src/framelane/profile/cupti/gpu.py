"""The sampling of one GPU."""

import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import addressof, byref
from typing import Any

from framelane.errors import DeviceError
from framelane.profile.cupti import abi, driver
from framelane.profile.cupti.buffer import SampleBuffer, stall_names
from framelane.profile.cupti.library import Cupti
from framelane.profile.cupti.subscriber import Call, call_alone
from framelane.profile.cupti.symbols import SourceLines
from framelane.profile.records import PcCount

HARDWARE_BUFFER_BYTES = 128 << 20
# CUPTI takes up to 31, but its manual warns that a long period may give no samples at all.
_MAX_PERIOD_EXPONENT = 20
_MAX_READS = 8  # Of the buffer in one go. CUPTI keeps the rest for the next.
_PARAMETERS: dict[str, type[ctypes.Structure]] = {
    "Enable": abi.PCSamplingEnableParams,
    "Disable": abi.PCSamplingDisableParams,
    "GetData": abi.PCSamplingGetDataParams,
    "GetNumStallReasons": abi.PCSamplingGetNumStallReasonsParams,
    "GetStallReasons": abi.PCSamplingGetStallReasonsParams,
    "SetConfigurationAttribute": abi.PCSamplingConfigurationInfoParams,
}


def period_exponent(interval_us: float, clock_khz: int) -> int:
    """The hardware samples every 2**n cycles."""
    return min(round(math.log2(interval_us * clock_khz / 1000)), _MAX_PERIOD_EXPONENT)


def configuration(
    counters: "ctypes.Array[ctypes.c_uint32]", buffer: SampleBuffer, period: int
) -> "ctypes.Array[abi.PCSamplingConfigurationInfo]":
    kind, data = abi.Attribute, abi.AttributeData
    settings = {
        kind.STALL_REASON: data(stallReasonData=(len(counters), addressof(counters))),
        kind.SAMPLING_DATA_BUFFER: data(samplingDataBufferData=addressof(buffer.data)),
        kind.COLLECTION_MODE: data(collectionModeData=abi.PC_SAMPLING_COLLECTION_MODE_CONTINUOUS),
        kind.SAMPLING_PERIOD: data(samplingPeriodData=period),
        kind.HARDWARE_BUFFER_SIZE: data(hardwareBufferSizeData=HARDWARE_BUFFER_BYTES),
    }
    infos = (abi.PCSamplingConfigurationInfo * len(settings))()
    for info, (attribute, value) in zip(infos, settings.items(), strict=True):
        info.attributeType, info.attributeData = attribute, value
    return infos


@functools.cache
def _buffers(device: int, counters: int) -> tuple[SampleBuffer, SampleBuffer]:
    """Never freed: CUPTI writes the first when the context ends, which may be after Python has."""
    buffers = SampleBuffer(counters), SampleBuffer(counters)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffers))
    return buffers


class SampledGpu:
    """Passes its samples, and the number of those lost, to `deliver`."""

    def __init__(
        self,
        cupti: Cupti,
        context: driver.Context,
        lines: SourceLines,
        deliver: Callable[[list[PcCount], int], None],
    ) -> None:
        self.context = context
        self._cupti = cupti
        self._lines = lines
        self._deliver = deliver

    def enable(self, interval_us: float) -> None:
        with self.context.current():
            count = self._count_counters()
            self._stalls = stall_names(self._start(count, interval_us)) if count else {}
            if count and not self._stalls:
                call_alone(self._cupti, [self._request("Disable")])
        if not self._stalls:
            raise DeviceError(
                f"CUPTI knows no stall reasons for this GPU. Check that {self._cupti.path} is new "
                "enough for it, and that the process loads no other release of CUPTI."
            )

    def read(self) -> None:
        """Fetches what CUPTI has put in its own buffer too. Does not wait for the GPU."""
        into = addressof(self._fetched.data)
        for _ in range(_MAX_READS):
            self._fetched.clear()
            with self.context.current():
                name, request = self._request("GetData", pcSamplingData=into)
                self._cupti.call(name, byref(request))
            self._decode(self._fetched, self._fetched.data.droppedSamples)
            if not self._fetched.data.totalNumPcs:
                break

    def finish(self) -> None:
        """CUPTI leaves the last samples in its own buffer, here or when the device is reset."""
        if not self.context.was_reset():
            try:
                self.read()
            finally:
                with self.context.current():
                    call_alone(self._cupti, [self._request("Disable")])
        # Each instruction that found no room had at least one sample.
        self._decode(self._held, self._held.data.droppedSamples + self._held.data.remainingNumPcs)

    def _count_counters(self) -> int:
        count = ctypes.c_size_t()
        self._enable_and(
            self._request("GetNumStallReasons", numStallReasons=addressof(count)),
            self._request("Disable"),
        )
        return count.value

    def _start(self, count: int, interval_us: float) -> dict[int, str]:
        """Returns the counters' names."""
        indexes = self._indexes = (ctypes.c_uint32 * count)()
        names = [ctypes.create_string_buffer(abi.STALL_REASON_STRING_SIZE) for _ in indexes]
        pointers = (ctypes.c_void_p * count)(*map(addressof, names))
        self._held, self._fetched = _buffers(self.context.device, count)
        self._held.clear()
        period = period_exponent(interval_us, driver.clock_khz(self.context.device))
        infos = configuration(indexes, self._held, period)
        self._enable_and(
            self._request(
                "GetStallReasons",
                numStallReasons=count,
                stallReasonIndex=addressof(indexes),
                stallReasons=addressof(pointers),
            ),
            self._request(
                "SetConfigurationAttribute",
                numAttributes=len(infos),
                pPCSamplingConfigurationInfo=addressof(infos),
            ),
        )
        return {index: name.value.decode() for index, name in zip(indexes, names, strict=True)}

    def _enable_and(self, *calls: Call) -> None:
        """In one go, since the first launch after enabling starts the sampling, as it is set."""
        call_alone(self._cupti, [self._request("Enable"), *calls], self._request("Disable"))

    def _decode(self, buffer: SampleBuffer, lost: int) -> None:
        self._lines.catch_up()
        self._deliver(buffer.decode(self._stalls, self._lines.find), lost)

    def _request(self, verb: str, **fields: Any) -> Call:
        return f"cuptiPCSampling{verb}", _PARAMETERS[verb](ctx=self.context.handle, **fields)
