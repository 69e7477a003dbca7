"""How a worker gets inputs onto its device, and results off it."""
