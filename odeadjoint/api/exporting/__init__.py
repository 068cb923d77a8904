"""A solve under `torch.export`, written as PyTorch operators alone."""
