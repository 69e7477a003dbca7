"""A DataLoader for PyTorch whose batches cross on lanes. It needs torch 2.6 or later."""

from framelane.torch.loader import DataLoader

__all__ = ["DataLoader"]
