"""The kernel store: turns a configuration into a library on disk. It needs no GPU."""

from .cache import cache_folder, obtain
from .kernel import Kernel, Quantizers, Unit
from .toolchain import BuildError

__all__ = ["BuildError", "Kernel", "Quantizers", "Unit", "cache_folder", "obtain"]
