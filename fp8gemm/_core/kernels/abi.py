"""The C interface of kernel libraries, mirroring csrc/cutlass/common/abi.h and its neighbours.

Every library is compiled with `assertions`, so the two sides cannot drift apart.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from ctypes import Structure, c_int64, sizeof
from typing import Any, ClassVar

import torch

from ..._formats.activations import FUNCTIONS, parts_of
from ..._formats.elements import DTYPES
from ..._formats.granularities import BY_NAME

# Words whose top byte is not zero are filled in at each call: see common/program.cuh.
SOURCE_SHIFT = 56

# The errors that a caller can do something about.
OTHER_CONTEXT = b"the call is in another context"
CLUSTER_TOO_LARGE = b"this context cannot hold a cluster of that size"

_ENUMS = {
    "DataType": "kFloat32 kFloat16 kBFloat16",
    "Raster": "kAlongM kAlongN",
    "Function": " ".join(each.cpp_name for each in FUNCTIONS.values()),
    "quantize::Granularity": "kTensor kRow kSegment kBlock kMx kNvfp4",
    "quantize::Format": "kE4m3 kE5m2 kE2m1 kE2m3 kE3m2",
    "quantize::Rounding": "kFloor kCeil kEven kRatioCeil",
}


def _codes(enum: str, members: dict[Any, str]) -> dict[Any, int]:
    return {key: _ENUMS[enum].split().index(member) for key, member in members.items()}


DATA_TYPES = _codes(
    "DataType", {torch.float32: "kFloat32", torch.float16: "kFloat16", torch.bfloat16: "kBFloat16"}
)
RASTERS = _codes("Raster", {"m": "kAlongM", "n": "kAlongN"})
FUNCTION_CODES = _codes("Function", {name: each.cpp_name for name, each in FUNCTIONS.items()})
GRANULARITIES = _codes(
    "quantize::Granularity", {name: each.cpp_name for name, each in BY_NAME.items()}
)
FORMATS = _codes(
    "quantize::Format",
    {DTYPES[name]: f"k{name.capitalize()}" for name in ("e4m3", "e5m2", "e2m1", "e2m3", "e3m2")},
)
ROUNDINGS = _codes(
    "quantize::Rounding",
    {"floor": "kFloor", "ceil": "kCeil", "even": "kEven", "rceil": "kRatioCeil"},
)

_POINTER = "*"


class Struct(Structure):
    """Each field is another struct, or one word that holds a pointer or a C++ type of that name."""

    cpp_name: ClassVar[str]
    cpp_types: ClassVar[dict[str, Any]]


def _struct(cpp_name: str, /, **types: Any) -> type[Struct]:
    fields = [(name, c_int64 if isinstance(kind, str) else kind) for name, kind in types.items()]
    members = {"_fields_": fields, "cpp_name": cpp_name, "cpp_types": types}
    return type(cpp_name.rpartition(":")[2], (Struct,), members)


def _integers(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "int64_t")


View = _struct(
    "View", data=_POINTER, type="DataType", **_integers("row_stride column_stride batch_stride")
)
Operand = _struct(
    "Operand", data=_POINTER, **_integers("rows pitch batch_stride"), block_scale=View, scale=View
)
Output = _struct(
    "Output", data=_POINTER, **_integers("row_stride column_stride batch_stride aligned")
)
Scaling = _struct(
    "Scaling", scale=_POINTER, given_scale=_POINTER, scale_pitch="int64_t", largest_amax="float"
)
Activation = _struct(
    "Activation", function="Function", first="float", second="float", third="float"
)
Gate = _struct("Gate", up=Operand, up_bias=View, activation=Activation)
Gemm = _struct(
    "Gemm",
    a=Operand,
    b=Operand,
    **_integers("k batches"),
    groups=_POINTER,
    out=Output,
    alpha="float",
    bias=View,
    beta="float",
    result_scale=_POINTER,
    token_rows=_POINTER,
    up_tokens=_POINTER,
    addend=Output,
    channel_factors=View,
    gate=Gate,
    scaling=Scaling,
)
Options = _struct(
    "Options",
    **_integers("sm_count device dependent_launch cluster_m cluster_n split_k stream_k swizzle"),
    raster="Raster",
    **_integers("stages share_sm short_groups settled_groups prefetch_bytes"),
)
Program = _struct(
    "Program",
    first=_POINTER,
    **_integers("device context"),
    scratch=_POINTER,
    scratch_bytes="int64_t",
)
QuantizerJob = _struct(
    "quantize::Job",
    x=_POINTER,
    type="DataType",
    **_integers("row_stride column_stride"),
    rows="int",
    columns="int",
    data=_POINTER,
    pitch="int64_t",
    format="quantize::Format",
    granularity="quantize::Granularity",
    scaling=Scaling,
    rounding="quantize::Rounding",
    largest_value="float",
    magnitudes=_POINTER,
)
Spread = _struct(
    "quantize::Spread",
    data=_POINTER,
    type="DataType",
    pitch="int64_t",
    repeats="unsigned",
    offset="float",
)
NormJob = _struct(
    "quantize::NormJob",
    job=QuantizerJob,
    epsilon="float",
    weight=Spread,
    wide_type="DataType",
    is_centred="int64_t",
    **dict.fromkeys(("addend", "sum", "bias", "scale", "shift"), Spread),
    heads="unsigned",
)
BothWays = _struct(
    "quantize::BothWays",
    job=QuantizerJob,
    transposed=QuantizerJob,
    sums=_POINTER,
    end=_POINTER,
    weights=_POINTER,
)
WeighedJob = _struct(
    "quantize::WeighedJob",
    job=QuantizerJob,
    weights=_POINTER,
    owners=_POINTER,
    owner_count="unsigned",
)
BothWaysJob = _struct("quantize::BothWaysJob", out=BothWays, sources=_POINTER, source_rows="int")
GateJob = _struct(
    "quantize::GateJob",
    out=BothWays,
    gate=QuantizerJob,
    up=QuantizerJob,
    factors=_POINTER,
    activation=Activation,
)
GateGradientJob = _struct("quantize::GateGradientJob", forward=GateJob, of_factors=_POINTER)
Unpack = _struct(
    "quantize::Unpack",
    weights=Operand,
    columns="int",
    matrices="int",
    ends=_POINTER,
    out=Output,
    format="quantize::Format",
    **_integers("micro_block row_shift"),
)

Tokens = _struct(
    "experts::Tokens", data=_POINTER, type="DataType", pitch="int64_t", rows="int", columns="int"
)
Input = _struct("experts::Input", values=Tokens, scale=View)
Routing = _struct(
    "experts::Routing",
    ids=_POINTER,
    ids_are_wide="int64_t",
    weights=View,
    input_weights=View,
    top_k="int",
    experts="int",
)
Rows = _struct(
    "experts::Rows", data=_POINTER, pitch="int64_t", scaling=Scaling, rounds_up="int64_t"
)
Weights = _struct("experts::Weights", matrices=Operand, row_shift="int64_t", bias=View)
Scatter = _struct(
    "experts::Scatter",
    x=Input,
    routing=Routing,
    alignment="int",
    out=Rows,
    ends=_POINTER,
    places=_POINTER,
)
Route = _struct("experts::Route", scatter=Scatter, sources=_POINTER, divisor="int", rows="int")
Batches = _struct(
    "experts::Batches",
    counts=_POINTER,
    experts="int",
    skipped="int",
    alignment="int",
    stride="int64_t",
)
Join = _struct("experts::Join", x=Input, batches=Batches, out=Rows, ends=_POINTER)
Split = _struct("experts::Split", rows=Tokens, batches=Batches, out=Tokens)
Activate = _struct(
    "experts::Activate",
    both=Tokens,
    end=_POINTER,
    activation=Activation,
    out=Rows,
    is_gated="int64_t",
)
Combine = _struct("experts::Combine", rows=Tokens, routing=Routing, places=_POINTER, out=Tokens)
Direct = _struct(
    "experts::Direct",
    x=Tokens,
    routing=Routing,
    gate_up=Weights,
    down=Weights,
    micro_block="int64_t",
    activation=Activation,
    is_gated="int64_t",
    inner=Tokens,
    out=Tokens,
)


def activation(word: str) -> Struct:
    name, numbers = parts_of(word)
    return Activation(FUNCTION_CODES[name], *map(real, numbers))


def real(number: float) -> int:
    """The word for a field of type float."""
    return int.from_bytes(struct.pack("<f", number), "little")


def assertions(*structs: type[Struct]) -> str:
    """C++ that compiles only if these structs, and all that they hold, are as Python has them."""
    claims = [
        f'std::string_view({name}) == "{text.decode()}"'
        for name, text in (
            ("kOtherContext", OTHER_CONTEXT),
            ("kClusterTooLarge", CLUSTER_TOO_LARGE),
        )
    ]
    for each in (Program, Options, *structs):
        claims += _claims(each)
    lines = (f'static_assert({c}, "abi.py differs");\n' for c in dict.fromkeys(claims))
    return f"#include <string_view>\nnamespace fp8gemm {{\n{''.join(lines)}}}\n"


def _claims(each: type[Struct]) -> Iterator[str]:
    yield f"sizeof({each.cpp_name}) == {sizeof(each)}"
    for name, kind in each.cpp_types.items():
        declared = f"decltype({each.cpp_name}::{name})"
        yield f"offsetof({each.cpp_name}, {name}) == {getattr(each, name).offset}"
        if kind == _POINTER:
            yield f"std::is_pointer_v<{declared}>"
            continue
        yield f"std::is_same_v<{declared}, {getattr(kind, 'cpp_name', kind)}>"
        if not isinstance(kind, str):
            yield from _claims(kind)
        for code, member in enumerate(_ENUMS.get(kind, "").split()):
            yield f"int({kind}::{member}) == {code}"
