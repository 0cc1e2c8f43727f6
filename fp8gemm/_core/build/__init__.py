"""Turns a kernel's source into a library on disk. It needs no GPU."""

from .cache import cache_folder, obtain
from .toolchain import BuildError

__all__ = ["BuildError", "cache_folder", "obtain"]
