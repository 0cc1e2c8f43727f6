"""Finds what a model's own block computes, so that one call can stand for it."""
