"""Layers whose weights stay wide, so that they can be trained. All their products run in FP8."""
