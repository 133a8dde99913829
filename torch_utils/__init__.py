"""PyTorch plumbing that knows nothing of any one network or method."""
