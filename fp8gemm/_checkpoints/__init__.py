"""Quantised checkpoints in the formats that publishers use: reading them, and writing them."""
