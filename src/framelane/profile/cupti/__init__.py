"""GPU program counters, through CUPTI's PC sampling. Importing this touches no CUDA."""

from framelane.profile.cupti.availability import why_unavailable
from framelane.profile.cupti.sampler import PcSampler

__all__ = ["PcSampler", "why_unavailable"]
