"""Products of quantised matrices: dense, batched and grouped."""
