"""Predicts how long each candidate takes on a problem.

A formula says that a kernel is as slow as the slowest of the SMs' own work, L2, device memory and
the power limit. A small network then corrects the formula's favourites by a bounded factor, for
effects such as the overlap of consecutive kernels. Coefficients and weights are data, which the
tuner fits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..._formats.granularities import BLOCK
from ..config import Config
from ..problem import Problem
from .quantities import NAMES, Array, columns_of, quantities

# Microseconds per unit of the quantity that each multiplies in `predict`, for a typical Hopper.
COEFFICIENTS = {
    "launch": 1.5,
    "unshared_launch": 0.5,
    "cluster_launch": 0.1,
    "preparing_launch": 1.5,
    "prepared_value": 1.0e-6,
    "launch_per_sm": 2.0e-3,
    "block": 0.08,
    "block_latency": 0.8,
    "block_reader": 5.0e-4,
    "block_mma": 2.0e-5,
    "block_promotion": 2.0e-6,
    "block_shared_byte": 4.0e-6,
    "block_loaded_byte": 8.0e-6,
    "block_column_scale": 1.0e-4,
    "block_decoded_row": 2.0e-3,
    "tile": 0.2,
    "restart": 0.8,
    "tile_byte": 1.0e-5,
    "last_tile_byte": 2.0e-5,
    "split": 0.3,
    "split_sender": 0.05,
    "split_byte": 2.0e-5,
    "l2_byte": 1.3e-7,
    "memory_byte": 2.4e-7,
    "reread_byte": 1.0e-8,
    "memory_byte_per_sm": 1.0e-5,
    "energy_flop": 5.0e-10,
    "energy_l2_byte": 2.0e-8,
    "energy_shared_byte": 5.0e-9,
}

# A product with an activation takes `fused_share` of the time of a plain one and a kernel after it,
# times each of the others for every doubling of its quantity. Two models' own times do not compare.
SHARE_COEFFICIENTS = (
    "fused_share",
    "share_by_time",
    "share_by_plain_time",
    "share_by_m",
    "share_by_k",
    "share_by_n",
)

MAX_CORRECTION = 0.3  # Of the logarithm of a time.
_SLACK = 1.35
WELL_KNOWN = 32  # The tuner times only favourites, so the network knows nothing of the rest.
# Sweeps have few products with more results than this, and the network's guesses there are wild.
_MOST_RESULTS = 2**27
_MANY_ROWS = 4096


@dataclass(frozen=True)
class CostModel:
    candidates: tuple[Config, ...]
    coefficients: Mapping[str, float] = field(default_factory=dict)
    # One hidden layer: its weights by quantity, its "bias", and the weights of the "output".
    correction: Mapping[str, Sequence[float]] = field(default_factory=dict)
    coarse_m: bool = False  # Whether nearby M share a choice, which makes a new M cheap.

    def times(self, configs: Sequence[Config], problem: Problem, sm_count: int) -> Array:
        """Microseconds for each of `configs`. Those far behind get the worst correction."""
        columns = columns_of(tuple(configs))
        work = quantities(columns, problem, sm_count)
        times = predict(work, {**COEFFICIENTS, **self.coefficients})
        if not self.correction:
            return times
        if (part := _familiar_part(problem)) is not problem:
            work = quantities(columns, part, sm_count)
        known = favourites(times, WELL_KNOWN)
        inputs = np.log1p(np.array([work[name] for name in NAMES])[:, known])
        hidden = np.tanh(inputs.T @ self.hidden_weights + self.correction["bias"])
        change = np.ones_like(times)
        change[known] = np.tanh(hidden @ self.correction["output"])
        return times * np.exp(MAX_CORRECTION * change)

    def best(self, configs: Sequence[Config], problem: Problem, sm_count: int) -> Config:
        return configs[int(self.times(configs, problem, sm_count).argmin())]

    def fused_share(self, problem: Problem, time: float, plain_time: float) -> float:
        """From the predictions for both products. It is 0 if it has not been fitted."""
        if SHARE_COEFFICIENTS[0] not in self.coefficients:
            return 0.0
        pairs = zip(SHARE_COEFFICIENTS, share_terms(problem, time, plain_time), strict=True)
        return math.prod(self.coefficients.get(name, 1.0) ** term for name, term in pairs)

    @functools.cached_property
    def hidden_weights(self) -> Array:
        unused = [0.0] * len(self.correction["bias"])
        return np.array([self.correction.get(name, unused) for name in NAMES])


def _familiar_part(problem: Problem) -> Problem:
    """The problem, or a part of it that the network can judge. Rows go first."""
    while problem.m * problem.weight_rows > _MOST_RESULTS:
        if problem.m > _MANY_ROWS:
            problem = replace(problem, m=problem.m // 2)
        else:
            problem = replace(problem, n=problem.n // 2)
    return problem


def share_terms(problem: Problem, time: float, plain_time: float) -> tuple[float, ...]:
    return 1.0, *map(math.log2, (time, plain_time, problem.m, problem.k, problem.n))


def favourites(times: Array, most: int) -> Array:
    """The indices of the shortest times, in order, without those far behind."""
    return times.argsort(kind="stable")[: min(most, (times <= _SLACK * times.min()).sum())]


def predict(q: Mapping[str, Array], c: Mapping[str, Array]) -> Array:
    """The formula, from the quantities `q` and the coefficients `c`."""
    block = _slowest(
        c["block"],
        c["block_latency"] / q["stages"],
        c["block_reader"] * q["readers"],
        (c["block_mma"] + c["block_promotion"] * q["promotes"]) * q["area"]
        + c["block_column_scale"] * q["column_scales"],
        c["block_decoded_row"] * q["decoded_rows"],
        c["block_shared_byte"] * q["shared_bytes"],
        c["block_loaded_byte"] * q["loaded_bytes"],
    )
    reduction = (
        c["split"] * q["is_split"]
        + c["split_sender"] * q["senders"]
        + c["split_byte"] * q["split_bytes"]
    )
    epilogue = c["tile"] + c["tile_byte"] * q["tile_bytes"] + reduction
    mainloop = q["blocks"] * block
    per_block_energy = (
        c["energy_flop"] * 2 * BLOCK * q["area"] + c["energy_shared_byte"] * q["shared_bytes"]
    )
    body = _slowest(
        mainloop + q["exposed_tiles"] * epilogue,
        mainloop / 2 + q["hidden_tiles"] * epilogue,
        c["l2_byte"] * q["l2_bytes"],
        c["memory_byte"] * q["memory_bytes"] + c["reread_byte"] * q["reread_bytes"],
        c["memory_byte_per_sm"] * q["memory_bytes"] / q["busy_sms"],
        per_block_energy * q["energy_blocks"] + c["energy_l2_byte"] * q["l2_bytes"],
    )
    launch = (
        c["launch"]
        + c["unshared_launch"] * q["crowding"]
        + c["launch_per_sm"] * q["busy_sms"]
        + c["cluster_launch"] * q["is_clustered"]
        + c["restart"] * q["restarts"]
        + c["preparing_launch"] * q["prepares"]
        + c["prepared_value"] * q["prepared_values"]
    )
    return launch + body + c["last_tile_byte"] * q["tile_bytes"] + reduction


def _slowest(*times: Array) -> Array:
    """A maximum with rounded corners: limits that are close to each other both matter."""
    return sum(time**6 for time in times) ** (1 / 6)
