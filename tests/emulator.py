"""Runs programs on a CPU, by doing with raw memory what each step's struct says.

It stands where a kernel library would, so all addresses, strides and scratch memory are the real
plan's. What it cannot vouch for is the device code.
"""

import copy
import ctypes
import itertools
import struct

import torch
from expert_cases import ACTIVATIONS, UNGATED, WITH_LIMITS

from fp8gemm._core.kernels import ARCHITECTURES, abi
from fp8gemm._core.kernels.target import Target
from fp8gemm._core.runtime import first_use, gpu, library, steps
from fp8gemm._formats.elements import DTYPES, FP6_TYPES, OPERAND_BITS, values_of
from fp8gemm._formats.granularities import MICRO_BLOCKS, SCALE_DTYPES
from fp8gemm._formats.request import Request
from fp8gemm._formats.swizzle import swizzled_size, unswizzle_scales

E4M3 = torch.float8_e4m3fn
TYPES = {code: dtype for dtype, code in abi.DATA_TYPES.items()}
FUNCTIONS = {code: name for name, code in abi.FUNCTION_CODES.items()}


def gate_of(activation, is_gated=True):
    name, numbers = (
        FUNCTIONS[activation.function],
        (activation.first, activation.second, activation.third),
    )
    if name in WITH_LIMITS:
        return WITH_LIMITS[name](*map(real, numbers))
    return (ACTIVATIONS if is_gated else UNGATED)[name]


def at(address, dtype, shape, strides):
    size = (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))) * dtype.itemsize
    memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    return memory.view(dtype).as_strided(shape, strides)


def real(word):
    return struct.unpack("<f", struct.pack("<I", word))[0]


def viewed(view, shape, absent):
    if not view.data:
        return torch.full(shape, absent)
    return at(view.data, TYPES[view.type], shape, (view.row_stride, view.column_stride)).float()


def operand(given, k, element, block_rows, micro_block, earlier_rows=0):
    dtype, rows = torch.uint8 if element in FP6_TYPES else DTYPES[element], given.rows
    assert (given.data | given.pitch) % 16 == 0
    shape = (rows, k * OPERAND_BITS[element] // 8 // dtype.itemsize)
    values = values_of(at(given.data, dtype, shape, (given.pitch // dtype.itemsize, 1)), element)
    if block_rows:
        scale = viewed(given.block_scale, (-(-rows // block_rows), -(-k // 128)), 1.0)
        values *= scale.repeat_interleave(block_rows, 0).repeat_interleave(128, 1)[:rows, :k]
    elif micro_block and element != "bf16" and given.block_scale.data:
        size = (earlier_rows + rows, -(-k // micro_block))
        flat = at(given.block_scale.data, SCALE_DTYPES[micro_block], (swizzled_size(*size),), (1,))
        scale = unswizzle_scales(flat, *size)[earlier_rows:]
        values *= scale.float().repeat_interleave(micro_block, 1)[:, :k]
    return values * viewed(given.scale, (rows, 1), 1.0)


def write_tokens(values, data, pitch, scaling, by_segment, rounds_up=False):
    rows, columns = values.shape
    if not scaling.scale:
        at(data, torch.bfloat16, values.shape, (pitch, 1)).copy_(values)
        return
    width = 128 if by_segment else columns
    blocks = torch.nn.functional.pad(values, (0, -columns % width)).unflatten(1, (-1, width))
    scale = blocks.abs().amax(2).clamp(1e-12, real(scaling.largest_amax)) * (1 / 448)
    scale = scale.log2().ceil().exp2() if rounds_up else scale
    if scaling.given_scale:
        scale = at(
            scaling.given_scale, torch.float32, scale.shape if by_segment else (1, 1), (0, 0)
        )
    at(scaling.scale, torch.float32, scale.shape, (1, scaling.scale_pitch)).copy_(scale)
    scaled = (blocks * scale.reciprocal()[..., None]).flatten(1)[:, :columns]
    at(data, E4M3, (rows, columns), (pitch, 1)).copy_(scaled.clamp(-448, 448))


def write_job(job, values):
    if job.granularity == abi.GRANULARITIES["128x128"]:
        data, scale = Request("128x128").evaluate(values)
        at(job.data, E4M3, data.shape, (job.pitch, 1)).copy_(data)
        at(job.scaling.scale, torch.float32, scale.shape, (scale.shape[1], 1)).copy_(scale)
        return
    by_segment = job.granularity == abi.GRANULARITIES["1x128"]
    if job.granularity == abi.GRANULARITIES["tensorwise"] and not job.scaling.given_scale:
        data, scale = Request("tensorwise").evaluate(values)
        at(job.data, E4M3, data.shape, (job.pitch, 1)).copy_(data)
        at(job.scaling.scale, torch.float32, (1, 1), (1, 1)).copy_(scale)
        return
    assert by_segment or job.granularity == abi.GRANULARITIES["rowwise"] or job.scaling.given_scale
    rounds_up = job.rounding == abi.ROUNDINGS["rceil"]
    write_tokens(values, job.data, job.pitch, job.scaling, by_segment, rounds_up)


def input_of(job, rows=None):
    shape = (job.rows if rows is None else rows, job.columns)
    return at(job.x, TYPES[job.type], shape, (job.row_stride, job.column_stride)).float()


def integers(address, count, dtype=torch.int32):
    return at(address, dtype, (count,), (1,))


def matrix_of(tokens):
    return at(tokens.data, TYPES[tokens.type], (tokens.rows, tokens.columns), (tokens.pitch, 1))


def of_group(given, group):
    """An operand or a view, moved on to a group's."""
    own = type(given).from_buffer_copy(given)
    if isinstance(own, abi.View):
        own.data += own.data and group * own.batch_stride * TYPES[own.type].itemsize
        return own
    own.data += group * own.batch_stride
    own.scale = of_group(own.scale, group)
    return own


def of_batch(variant, g, batch):
    own = type(g).from_buffer_copy(g)
    own.batches = 1
    for name in ("a", "b", "bias", "channel_factors"):
        setattr(own, name, of_group(getattr(g, name), batch))
    own.a.block_scale, own.b.block_scale = (of_group(x.block_scale, batch) for x in (g.a, g.b))
    for matrix in (own.out, own.addend):
        matrix.data += (
            matrix.data and batch * matrix.batch_stride * DTYPES[variant.out_dtype].itemsize
        )
    return own


def tokens_of(variant, g):
    micro, a = MICRO_BLOCKS.get(variant.recipe), g.a
    form = g.k, variant.a_dtype, variant.block_rows[0], micro
    if g.token_rows:
        sources = integers(g.token_rows, a.rows)[: integers(g.groups, g.batches)[-1]]
        a = type(a).from_buffer_copy(a)
        a.rows = max(int(sources.max()) + 1, 1) if len(sources) else 1
        return operand(a, *form)[sources.clamp(min=0)]
    values = operand(a, *form)
    if g.up_tokens:
        up = at(g.up_tokens, torch.bfloat16, values.shape, (a.pitch // 2, 1)).float()
        values = gate_of(g.gate.activation)(values, up).bfloat16().float()
    return values


def gemm(kernel, g):
    if not g.groups and g.batches > 1:
        for batch in range(g.batches):
            gemm(kernel, of_batch(kernel.variant, g, batch))
        return
    variant, micro = kernel.variant, MICRO_BLOCKS.get(kernel.variant.recipe)
    assert variant.grouping in ("none", "m") and bool(g.groups) == (variant.grouping == "m")
    assert not (variant.block_scaled and g.a.scale.data)
    a = tokens_of(variant, g)
    ends = integers(g.groups, g.batches).tolist() if g.groups else [len(a)]

    def product(weights, bias, earlier_rows=0):
        parts = []
        for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
            own = of_group(weights, group)
            scales = own.block_scale
            scales.data += scales.data and group * scales.batch_stride * (1 if micro else 4)
            b = operand(own, g.k, variant.b_dtype, variant.block_rows[1], micro, earlier_rows)
            biases = viewed(of_group(bias, group), (1, len(b)), 0.0)
            parts.append(a[begin:end] @ b.T * real(g.alpha) + biases)
        return torch.cat(parts)

    result = product(g.b, g.bias)
    if not len(result):
        return
    if variant.epilogue == "gated":
        result = gate_of(g.gate.activation)(result, product(g.gate.up, g.gate.up_bias, g.b.rows))
    elif variant.epilogue == "activated":
        result = gate_of(g.gate.activation, is_gated=False)(result)
    if variant.epilogue != "plain":
        write_tokens(result, g.out.data, g.out.row_stride, g.scaling, by_segment=True)
        return
    result *= viewed(g.channel_factors, (1, result.shape[1]), 1.0)
    out, addend = (
        matrix.data
        and at(matrix.data, DTYPES[variant.out_dtype], result.shape, (matrix.row_stride, 1))
        for matrix in (g.out, g.addend)
    )
    assert not g.out.aligned or (g.out.data | g.out.row_stride * out.itemsize) % 16 == 0
    out.copy_(result + real(g.beta) * addend.float() if real(g.beta) else result)


def quantize(_, job):
    if job.granularity < abi.GRANULARITIES["mxfp8"]:
        return write_job(job, input_of(job))
    dtype, name, rounding = (
        next(key for key, code in codes.items() if code == given)
        for codes, given in (
            (abi.FORMATS, job.format),
            (abi.GRANULARITIES, job.granularity),
            (abi.ROUNDINGS, job.rounding),
        )
    )
    given = job.scaling.given_scale
    factor = at(given, torch.float32, (1,), (1,)) if given else None
    request = Request(name, dtype, rounding=rounding)
    data, scale = request.evaluate(input_of(job), factor)
    at(job.data, torch.uint8, data.shape, (job.pitch, 1)).copy_(data.view(torch.uint8))
    at(job.scaling.scale, torch.uint8, scale.shape, (1,)).copy_(scale.view(torch.uint8))


def norm(_, job):
    out = job.job
    shape = out.rows // job.heads, job.heads * out.columns
    x = at(out.x, TYPES[out.type], shape, (out.row_stride, out.column_stride))
    x = x.float().reshape(out.rows, -1)

    def rows_of(spread):
        shape = (-(-len(x) // spread.repeats), x.shape[1])
        return at(spread.data, TYPES[spread.type], shape, (spread.pitch, 1))

    def by_token(spread):
        return rows_of(spread).float()[torch.arange(len(x)) // spread.repeats]

    if job.addend.data:
        assert (job.sum.data | job.sum.pitch) % 16 == 0
        x = rows_of(job.sum).copy_(x + by_token(job.addend)).float()
    x = x - x.mean(1, keepdim=True) * job.is_centred
    x = x * (x.square().mean(1, keepdim=True) + real(job.epsilon)).rsqrt()
    for factor, term in ((job.weight, job.bias), (job.scale, job.shift)):
        x = x * (by_token(factor) + real(factor.offset)) if factor.data else x
        x = x + by_token(term) if term.data else x
    if out.scaling.scale:
        write_job(out, x)
    else:
        at(out.data, TYPES[job.wide_type], x.shape, (out.pitch, 1)).copy_(x)


def write_both_ways(both, values):
    assert not both.end
    weights = at(both.weights, torch.float32, values.shape[1:], (1,)) if both.weights else 1
    write_job(both.job, values * weights)
    write_job(both.transposed, values.T)
    if both.sums:
        sums = torch.stack([rows.sum(0) for rows in values.split(128)])
        at(both.sums, torch.float32, sums.shape, (sums.shape[1], 1)).copy_(sums)


def both_ways(_, job):
    own = job.out.job
    assert not job.sources and (own.x | 2 * own.row_stride) % 16 == 0 and own.column_stride == 1
    write_both_ways(job.out, input_of(own, job.source_rows))


def weighed(_, job):
    x, count = input_of(job.job), job.owner_count
    weights = at(job.weights, torch.float32, (count, x.shape[1]), (x.shape[1], 1))
    owners = integers(job.owners, len(x), torch.int64) if job.owners else torch.zeros(1).long()
    write_job(job.job, x * weights[owners.where((owners >= 0) & (owners < count), 0)])


def gate(unit, job):
    assert not job.factors
    halves = [half for half in (job.gate, job.up) if half.data]
    for half in halves:
        quantize(unit, half)
    write_both_ways(job.out, gate_of(job.activation, len(halves) == 2)(*map(input_of, halves)))


def gate_gradient(_, job):
    def stored(half):
        shape, scaling = (half.rows, half.columns // 128), half.scaling
        scale = at(scaling.scale, torch.float32, shape, (1, scaling.scale_pitch))
        data = at(half.data, E4M3, (half.rows, half.columns), (half.pitch, 1))
        return data.float() * scale.repeat_interleave(128, 1)

    forward = job.forward
    assert not forward.factors and not job.of_factors
    halves = [stored(half).requires_grad_() for half in (forward.gate, forward.up) if half.data]
    with torch.enable_grad():
        gated = gate_of(forward.activation, len(halves) == 2)(*halves)
    gradients = torch.autograd.grad(gated, halves, input_of(forward.gate))
    write_both_ways(forward.out, torch.cat(gradients, 1))


def used_matrices(job):
    ends = integers(job.ends, job.matrices).tolist() if job.ends else range(1, job.matrices + 1)
    return [i for i, (begin, end) in enumerate(itertools.pairwise([0, *ends])) if end > begin]


def transpose(_, job):
    shape, out = (job.weights.rows, job.columns), job.out
    for i in used_matrices(job):
        codes = at(of_group(job.weights, i).data, torch.uint8, shape, (job.weights.pitch, 1))
        at(out.data + i * out.batch_stride, torch.uint8, shape, (1, out.row_stride)).copy_(codes)


def decode(_, job):
    element = next(name for name, t in DTYPES.items() if abi.FORMATS.get(t) == job.format)
    shape, out = (job.weights.rows, job.columns), job.out
    for i in used_matrices(job):
        own = of_group(job.weights, i)
        own.block_scale.data += own.block_scale.data and i * own.block_scale.batch_stride
        if not job.micro_block:
            own.block_scale, own.scale = own.scale, abi.View()
        rows = 0 if job.micro_block else 1 << job.row_shift
        values = operand(own, job.columns, element, rows, job.micro_block)
        at(out.data + 2 * i * out.batch_stride, torch.bfloat16, shape, (shape[1], 1)).copy_(values)


def write_rows(values, rows):
    if len(values):
        write_tokens(values, rows.data, rows.pitch, rows.scaling, True, rows.rounds_up)


def activate(_, job):
    both = matrix_of(job.both)[: integers(job.end, 1)[0] if job.end else None]
    function = gate_of(job.activation, job.is_gated)
    write_rows(function(*both.float().chunk(1 + job.is_gated, 1)), job.out)


def routed(routing, tokens):
    """Each pair's expert, or -1; its result's weight; and its token's."""
    pairs = tokens * routing.top_k
    ids = integers(routing.ids, pairs, torch.int64 if routing.ids_are_wide else torch.int32)
    weights = (
        at(view.data, TYPES[view.type], (pairs,), (1,)).float() if view.data else torch.ones(pairs)
        for view in (routing.weights, routing.input_weights)
    )
    return ids.where((ids >= 0) & (ids < routing.experts), -1), *weights


def sorted_pairs(job):
    """Each row's pair. It writes the places and the ends."""
    ids, pairs = routed(job.routing, job.x.values.rows)[0], []
    places = integers(job.places, len(ids)).fill_(-1)
    for expert in range(job.routing.experts):
        for pair in (ids == expert).nonzero()[:, 0].tolist():
            places[pair] = len(pairs)
            pairs.append(pair)
        pairs += [-1] * (-len(pairs) % job.alignment)
        integers(job.ends, job.routing.experts)[expert] = len(pairs)
    return pairs


def write_input(x, rows, sources, batch=0, stride=0):
    """Tokens that are quantised already keep their codes, if the rows have any."""
    given, form = x.values, rows.scaling
    shape, dtype = (given.rows, given.columns), E4M3 if x.scale.data else TYPES[given.type]
    first = given.data + batch * stride * dtype.itemsize
    values = at(first, dtype, shape, (given.pitch, 1)).float()[sources]
    if not x.scale.data or not len(values):
        return write_rows(values, rows)
    assert (first | given.pitch * (given.rows > 1)) % 16 == 0
    scale = viewed(of_group(x.scale, batch), (given.rows, -(-given.columns // 128)), 1.0)[sources]
    if not form.scale:
        return write_rows(values * scale.repeat_interleave(128, 1)[:, : given.columns], rows)
    at(rows.data, E4M3, values.shape, (rows.pitch, 1)).copy_(values)
    at(form.scale, torch.float32, scale.shape, (1, form.scale_pitch)).copy_(scale)


def route(_, job):
    pairs, inner = sorted_pairs(job.scatter), job.scatter
    sources = [pair // job.divisor for pair in pairs] + [-1] * (job.rows - len(pairs))
    if sources:
        integers(job.sources, len(sources)).copy_(torch.tensor(sources))
    if inner.out.data:
        assert not inner.routing.input_weights.data
        write_input(inner.x, inner.out, slice(None))


def batch_rows(batches, window):
    """For each expert, its first row, its count, and where its padding ends."""
    end = 0
    for count in integers(batches.counts, batches.experts).tolist():
        first, count = end, min(max(count - batches.skipped, 0), window)
        end += count + -count % batches.alignment
        yield first, count, end


def join(_, job):
    for expert, (first, count, end) in enumerate(batch_rows(job.batches, job.x.values.rows)):
        rows = type(job.out).from_buffer_copy(job.out)
        rows.data += first * rows.pitch * (1 if rows.scaling.scale else 2)
        rows.scaling.scale += rows.scaling.scale and 4 * first
        write_input(job.x, rows, slice(count), expert, job.batches.stride)
        integers(job.ends, job.batches.experts)[expert] = end


def split(_, job):
    out, batches = job.out, job.batches
    shape = batches.experts, out.rows, out.columns
    results = at(out.data, TYPES[out.type], shape, (batches.stride, out.pitch, 1))
    for expert, (first, count, _) in enumerate(batch_rows(batches, out.rows)):
        results[expert, :count] = matrix_of(job.rows)[first : first + count]


def scatter(_, job):
    x, routing = job.x.values, job.routing
    sources = [pair // routing.top_k for pair in sorted_pairs(job)]
    factors = routed(routing, x.rows)[2]
    places = integers(job.places, len(factors))
    write_input(job.x, job.out, sources)
    if routing.input_weights.data and sources:
        rows, scale = job.out, job.out.scaling
        weighed = (
            at(rows.data, torch.bfloat16, (len(sources), x.columns), (rows.pitch, 1))
            if not scale.scale
            else at(
                scale.scale,
                torch.float32,
                (len(sources), -(-x.columns // 128)),
                (1, scale.scale_pitch),
            )
        )
        used = places[places >= 0].long()
        weighed[used] = (weighed[used] * factors[places >= 0, None]).to(weighed.dtype)


def combine(_, job):
    out = matrix_of(job.out)
    places = integers(job.places, len(out) * job.routing.top_k)
    shares = routed(job.routing, len(out))[1] if job.routing.ids else torch.ones(len(places))
    rows = (matrix_of(job.rows)[places].float() * shares[:, None]).where(places[:, None] >= 0, 0)
    out.copy_(rows.unflatten(0, (len(out), -1)).sum(1))


def direct(_, job):
    def project(row, weights, expert):
        own, k = of_group(weights.matrices, expert), len(row)
        if job.micro_block:
            own.block_scale.data += expert * own.block_scale.batch_stride
            values = operand(own, k, "e2m1", 0, job.micro_block)
        else:
            own.block_scale, own.scale = own.scale, abi.View()
            values = operand(own, k, "e4m3", 1 << weights.row_shift, 0)
        return values @ row + viewed(of_group(weights.bias, expert), (1, own.rows), 0.0)[0]

    x = matrix_of(job.x).float()
    (ids, shares, factors), sums = routed(job.routing, len(x)), torch.zeros_like(x)
    for pair, expert in enumerate(ids.tolist()):
        if expert >= 0:
            token = pair // job.routing.top_k
            both = project(x[token] * factors[pair], job.gate_up, expert)
            inner = gate_of(job.activation, job.is_gated)(*both.chunk(1 + job.is_gated))
            sums[token] += shares[pair] * project(inner.bfloat16().float(), job.down, expert)
    matrix_of(job.out).copy_(sums)


class Emulator:
    """CPU tensors pass for those of an H100. `launched` has the names of the steps run so far."""

    def __init__(self, monkeypatch):
        self.programs, self.launched, self.kernels = {}, [], []
        target = Target(ARCHITECTURES["sm90"], "an emulator", 132)
        for name, stand_in in {
            "device_of": lambda tensor: None if tensor.is_meta else 0,
            "current_device": lambda: 0,
            "current_stream": lambda device: 0,
            "empty": self.poisoned,
            "context": lambda device: (1, target),
        }.items():
            monkeypatch.setattr(gpu, name, stand_in)
        monkeypatch.setattr(library, "load", self.load)
        monkeypatch.setattr(steps, "_product_step", steps._product_step.__wrapped__)
        monkeypatch.setattr(first_use, "_has_passed", lambda subject: True)

    @staticmethod
    def poisoned(shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    def load(self, unit):
        def append(handle, arguments, _, name):
            step = (unit, name, bytes(arguments._obj), type(arguments._obj))
            self.programs.setdefault(id(handle._obj), []).append(step)

        loaded = copy.copy(self)
        loaded.append = {n: lambda *given, n=n: append(*given, n) for n in unit.steps}
        return loaded

    def destroy(self, handle):
        self.programs.pop(id(handle._obj), None)

    def run(self, handle, call):
        words = struct.unpack(f"{len(call) // 8}Q", call)
        for unit, name, fixed, kind in self.programs[id(handle._obj)]:
            own = struct.unpack(f"{len(fixed) // 8}Q", fixed)
            filled = (w % 2**56 + words[w >> 56] if w >> 56 else w for w in own)
            is_fused = name == "gemm" and unit.variant.epilogue != "plain"
            self.launched.append(unit.variant.epilogue if is_fused else name)
            self.kernels.append(unit)
            globals()[name](unit, kind.from_buffer_copy(struct.pack(f"{len(own)}Q", *filled)))
