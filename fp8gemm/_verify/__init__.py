"""What calls mean in plain PyTorch, and the checks of kernels against that."""
