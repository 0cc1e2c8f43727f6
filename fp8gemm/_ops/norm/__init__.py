"""Norms, fused with the quantiser."""
