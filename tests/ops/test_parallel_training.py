"""Training on several real ranks, on the CPU."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases import relative_error
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import fp8gemm
from fp8gemm.nn._layer import Layer

WIDTH, STEPS = 512, 4
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return x + self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


class GatheredBytes(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if "allgather" in operator.__name__.replace("_", "") and operator.namespace == "c10d":
            self.count += args[0].nbytes
        return operator(*args, **(kwargs or {}))


def converted(recipe, device):
    torch.manual_seed(0)
    return fp8gemm.nn.convert(torch.nn.Sequential(Mlp(), Mlp()).to(device), recipe, training=True)


def sharded(model, mesh, **options):
    for part in (*model, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def losses(model, mesh=None, optimiser=None, steps=STEPS):
    """Over all ranks, each of which has its share of the tokens."""
    optimiser = optimiser or torch.optim.Adam(model.parameters(), 2e-3)
    normal = torch.randn(512 + WIDTH, 16, generator=torch.Generator().manual_seed(1))
    x = normal[:512] @ normal[512:].T / 4
    x = x if mesh is None else x.chunk(mesh.size())[mesh.get_local_rank()]
    x, found = x.to(next(model.parameters()).device), torch.zeros(steps)
    for step in range(steps):
        (loss := (model(x) - x.roll(1, 1)).square().mean()).backward()
        optimiser.step(), optimiser.zero_grad()
        found[step] = loss.item()
    if mesh is not None:
        dist.all_reduce(found, group=mesh.get_group())
    return found / (1 if mesh is None else mesh.size())


def gathering_wide():
    return mock.patch.object(Layer, "gathered_format", lambda *_: None)


def fsdp_gathers_half_the_bytes_for_the_same_results(mesh, recipe):
    results = []
    for way in (gathering_wide, contextlib.nullcontext):
        with way():
            model = sharded(converted(recipe, mesh.device_type), mesh, mp_policy=BF16)
            found = losses(model, mesh)
            with GatheredBytes() as gathered:
                losses(model, mesh, steps=1)
        results.append((found, model[0].up.weight.to_local(), gathered.count))
    (*wide, wide_bytes), (*narrow, narrow_bytes) = results
    assert all(map(torch.equal, wide, narrow)) and 0.5 <= narrow_bytes / wide_bytes < 0.51
    alone = losses(converted(recipe, mesh.device_type))
    assert relative_error(narrow[0], alone) < 0.01 and alone[-1] < 0.8 * alone[0], (
        narrow[0],
        alone,
    )


def other_uses_of_fsdp_keep_their_meaning(mesh):
    def fresh(**options):
        return sharded(converted("rowwise", "cpu"), mesh, **options)

    expected, compiled = losses(fresh(), mesh), fresh()
    compiled[0].unshard()
    assert torch.equal(compiled[0].up.weight, converted("rowwise", "cpu")[0].up.weight)
    compiled[0].reshard()
    for block in compiled:
        block.compile(backend="aot_eager")
    late = sharded(fp8gemm.nn.restore(converted("rowwise", "cpu")), mesh)
    across = fresh(shard_placement_fn=lambda weight: Shard(weight.dim() - 1))
    for model in (compiled, fp8gemm.nn.convert(late, "rowwise", training=True), across):
        assert relative_error(losses(model, mesh), expected) < 0.01


def fsdp_may_split_weights_again_over_fewer_ranks(mesh):
    models = (
        sharded(converted("rowwise", "cpu"), mesh, reshard_after_forward=n) for n in (True, 2)
    )
    assert torch.equal(*(losses(model, mesh, steps=2) for model in models))


def a_distributed_checkpoint_resumes_on_a_blank_model(mesh, folder):
    models = [sharded(converted("blockwise", device), mesh) for device in ("cpu", "meta")]
    models[1].to_empty(device="cpu")
    first, second = ((model, torch.optim.Adam(model.parameters(), 2e-3)) for model in models)
    losses(first[0], mesh, first[1], 2)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert torch.equal(*(losses(model, mesh, optimiser, 2) for model, optimiser in (first, second)))
    models[1][0].unshard()
    assert models[1][0].up.weight.codes.dtype == torch.float8_e4m3fn


def fsdp_and_tensor_parallelism_follow_one_rank(world, recipe):
    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("data", "tensor"))
    results = []
    for way in (gathering_wide, contextlib.nullcontext):
        with way():
            model = converted(recipe, "cpu")
            for block in model:
                plan = dict.fromkeys(("gate", "up"), ColwiseParallel()) | {
                    "down": RowwiseParallel()
                }
                parallelize_module(block, mesh["tensor"], plan)
            results.append(losses(sharded(model, mesh["data"]), mesh["data"]))
    assert torch.equal(*results)
    assert relative_error(results[1], losses(converted(recipe, "cpu"))) < 0.01


def experts_are_divided_among_ranks(mesh):
    torch.manual_seed(0)
    stacks, biases = (
        (torch.randn(4, 256, 128) / 11, torch.randn(4, 128, 128) / 11),
        (torch.randn(4, 256), torch.randn(4, 128)),
    )
    whole = fp8gemm.nn.Experts.quantized(*stacks, "blockwise", training=True, biases=biases)
    divided, gathered = copy.deepcopy(whole), fully_shard(copy.deepcopy(whole), mesh=mesh)
    for name, weight in whole.named_parameters():
        own = distribute_tensor(weight.detach(), mesh, [Shard(0)])
        divided.register_parameter(name, torch.nn.Parameter(own))
    x, (shares, ids), results = torch.randn(70, 128), torch.rand(70, 4).topk(2), []
    for layer in (whole, divided, gathered):
        inputs = [tensor.clone().requires_grad_() for tensor in (x, shares)]
        (result := layer(inputs[0], ids, inputs[1])).backward(x)
        grads = [p.grad if layer is whole else p.grad.full_tensor() for p in layer.parameters()]
        results.append([result, *(tensor.grad for tensor in inputs), *grads])
    for expected, *found in zip(*results, strict=True):
        assert all(relative_error(each, expected) < 1e-5 for each in found)


def rank_main(rank, world, folder, device):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=world)
    if device == "cuda":
        torch.cuda.set_device(0)
    mesh = init_device_mesh(device, (world,))
    for recipe in ("rowwise", "blockwise"):
        fsdp_gathers_half_the_bytes_for_the_same_results(mesh, recipe)
        if world == 4:
            fsdp_and_tensor_parallelism_follow_one_rank(world, recipe)
    if world == 4:
        fsdp_may_split_weights_again_over_fewer_ranks(mesh)
    elif device == "cpu":
        fsdp_and_tensor_parallelism_follow_one_rank(world, "rowwise")
        other_uses_of_fsdp_keep_their_meaning(mesh)
        a_distributed_checkpoint_resumes_on_a_blank_model(mesh, folder / "saved")
        experts_are_divided_among_ranks(mesh)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("world", "device"), [(2, "cpu"), (4, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)]
)
def test_ranks(tmp_path, monkeypatch, world, device):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, (world, tmp_path, device), nprocs=world)
