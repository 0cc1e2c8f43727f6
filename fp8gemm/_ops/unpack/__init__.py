"""Quantised weights transposed, or decoded to bf16."""
