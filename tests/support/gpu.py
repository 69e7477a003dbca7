"""GPU work that takes long enough to see who waits for it."""

import functools

SLOW_MS = 200


@functools.cache
def _busy_kernel():
    import cupy

    source = """
    extern "C" __global__ void busy(unsigned long long nanoseconds) {
      unsigned long long start, now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
    }"""
    return cupy.RawKernel(source, "busy")


def occupy(stream, milliseconds=SLOW_MS):
    """Queue a kernel that runs for so long on a stream of torch or CuPy."""
    import cupy

    with stream if hasattr(stream, "ptr") else cupy.cuda.Stream.from_external(stream):
        _busy_kernel()((1,), (1,), (cupy.uint64(milliseconds * 1_000_000),))


def warm_up(torch):
    """The first launch of a kernel loads it, and that does wait for the GPU. Returns a stream."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        scratch = torch.zeros(4 << 20, dtype=torch.uint8, device="cuda").fill_(1)
        scratch.clone().copy_(scratch)
    occupy(side, 0)
    torch.cuda.synchronize()
    return side


def used_bytes():
    """On the whole GPU, by every process."""
    import cupy

    free, total = cupy.cuda.runtime.memGetInfo()
    return total - free
