"""The kernel store: turns a configuration into a library on disk. It needs no GPU."""

from .cache import cache_folder
from .cache import obtain
from .._kernels.instance import Kernel
from .._kernels.instance import Quantizers
from .._kernels.instance import Unit
from .toolchain import BuildError

__all__ = ["BuildError", "Kernel", "Quantizers", "Unit", "cache_folder", "obtain"]
