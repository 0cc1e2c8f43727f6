"""How a block of the persistent kernel divides its warpgroups, and an SM's registers among them."""

from __future__ import annotations

from typing import NamedTuple

WARPGROUP_THREADS = 128
SLAB_ROWS = 64  # Of one MMA instruction.
ADDRESS_REGISTERS = 28  # What a math thread holds besides sums and operands.
LOADER_REGISTERS = {"tight": 32, "usual": 40, "groups": 56}

_SM_REGISTERS = 65536
_MOST_REGISTERS = 248  # Per thread. They are dealt out in eights.


class Warpgroups(NamedTuple):
    """A team is the math warpgroups that compute one tile."""

    teams: int = 1
    along_m: int = 1
    along_k: int = 1
    loaders: int = 1

    @property
    def math(self) -> int:
        return self.teams * self.along_m * self.along_k

    @property
    def fewest_loader_registers(self) -> int:
        return LOADER_REGISTERS["tight" if self.math == 3 else "usual"]

    def launch_registers(self, blocks_per_sm: int) -> int:
        """What every thread starts with."""
        threads = blocks_per_sm * (self.math + self.loaders) * WARPGROUP_THREADS
        return min(_SM_REGISTERS // threads // 8 * 8, _MOST_REGISTERS)

    def math_registers(self, blocks_per_sm: int, loader_registers: int) -> int:
        """The loaders give the math warpgroups all that they can spare."""
        pool = self.launch_registers(blocks_per_sm) * (self.math + self.loaders)
        return min((pool - self.loaders * loader_registers) // self.math // 8 * 8, _MOST_REGISTERS)
