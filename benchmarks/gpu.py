"""GPU lanes beside torch.multiprocessing and the floors: python -m benchmarks.gpu"""

import importlib.util
import subprocess
from functools import partial

from benchmarks import egl_stream
from benchmarks import gpu_contenders as gpu
from benchmarks import gpu_hops as hops
from benchmarks import gpu_trips as trips
from benchmarks.harness import ALWAYS, Case, describe_machine, main

HOLOSCAN_HAND_OFF, HOLOSCAN_HOPS = {}, {}
if importlib.util.find_spec("holoscan"):
    from benchmarks.holoscan_contenders import HoloscanHandOff, HoloscanHops

    HOLOSCAN_HAND_OFF, HOLOSCAN_HOPS = {"Holoscan": HoloscanHandOff}, {"Holoscan": HoloscanHops}

CASES = [
    Case(
        "Hand-off to a torch tensor, no GPU work, 1080p",
        {
            "framelane, default settings": gpu.LaneHandOff,
            "framelane, sleeping": partial(gpu.LaneHandOff, spin_us=0),
            "framelane, through a capsule": gpu.CapsuleHandOff,
            "torch.multiprocessing": gpu.TorchHandOff,
            "floor: torch.from_dlpack alone": gpu.DlpackAlone,
            **HOLOSCAN_HAND_OFF,
            **({"EGLStream": egl_stream.EglHandOff} if egl_stream.LIBRARY else {}),
        },
    ),
    Case(
        "Hop with a kernel on each side, 1080p",
        {
            "floor: fixed buffers and IPC events": hops.EventHops,
            "framelane, polling": partial(hops.LaneHops, spin_us=ALWAYS),
            "framelane, default settings": hops.LaneHops,
            "framelane, torch.add, protect=False": partial(hops.TorchLaneHops, protect=False),
            "framelane, torch.add, a kept tensor": partial(hops.TorchLaneHops, protect=True),
            **HOLOSCAN_HOPS,
        },
    ),
    Case(
        "Julia frame from the GPU to a host reader, 1080p",
        {
            "framelane, polling": partial(gpu.LaneDownload, spin_us=ALWAYS),
            "framelane, default settings": gpu.LaneDownload,
            "sync, heap, shared memory": gpu.HeapDownload,
        },
    ),
    Case(
        "Julia frame from the GPU into an ivshmem backing file, 1080p",
        {
            "framelane, polling": partial(gpu.IvshmemDownload, spin_us=ALWAYS),
            "framelane, default settings": gpu.IvshmemDownload,
            "sync, heap, shared memory": gpu.HeapDownload,
        },
    ),
    *(
        Case(
            f"Host to GPU and back, each way, {size}",
            {
                "floor: bare pinned DMA": partial(trips.BareTrip, pixels),
                "framelane, polling": partial(trips.LaneTrip, pixels, spin_us=ALWAYS),
                "framelane, default settings": partial(trips.LaneTrip, pixels),
                "framelane, a named stream": partial(trips.LaneTrip, pixels, stream=1),
            },
        )
        for size, pixels in {"1080p": gpu.PIXELS, "4K": (2160, 3840)}.items()
    ),
]

if __name__ == "__main__":
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    card = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    main(CASES, f"{card}; {describe_machine(['numpy', 'torch'])}", rounds=3)
