"""DTensor, on two CPU ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from cases import ACCURATE, BLOCKWISE, exact_case, relative_error
from expert_cases import expert_layer

import fp8gemm


def products(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor.debug import CommDebugMode

    def spread(tensor, axis):
        """Without communication, since gloo cannot move FP8."""
        if axis is None or tensor.shape[axis] == 1:
            return DTensor.from_local(tensor, mesh, [Replicate()])
        return DTensor.from_local(tensor.chunk(2, axis)[dist.get_rank()], mesh, [Shard(axis)])

    # The sharded axis of each of a, b, their scales and the bias.
    layouts = {
        Shard(0): (0, None, 0, None, None),
        Shard(1): (None, 1, None, 1, 0),
        Partial(): (1, 0, 1, 0, None),
    }
    for variant in (ACCURATE, BLOCKWISE):
        case = exact_case(6, 256, 512, variant).but(out_dtype=torch.float32)
        for placement, axes in layouts.items():
            arguments = list(map(spread, case.arguments, axes))
            with CommDebugMode() as communication:
                result = fp8gemm.scaled_mm(*arguments, out_dtype=torch.float32)
            assert (result.placements, communication.get_total_counts()) == ((placement,), 0)
            case.assert_gives(result.full_tensor())

    x = torch.randn(256, 384)  # Two ranks would cut a block along K in two.
    for granularity in ("tensorwise", "rowwise", "1x128", "128x128"):
        for axis in (0, 1):
            scale = fp8gemm.quantize(spread(x, axis), granularity)[1]
            assert torch.equal(scale.full_tensor(), fp8gemm.quantize(x, granularity)[1])


def layers(mesh):
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    x = torch.randn(2, 128, 256)
    for recipe in ("rowwise", "blockwise"):
        wide = torch.nn.Sequential(
            torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)
        )
        for training in (False, True):
            whole = fp8gemm.nn.convert(copy.deepcopy(wide), recipe, training=training)
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            sharded = parallelize_module(copy.deepcopy(wide), mesh, plan)
            fp8gemm.nn.convert(sharded, recipe, training=training)
            held = {i: getattr(sharded[i].weight, "codes", sharded[i].weight) for i in (0, 2)}
            assert isinstance(held[2], DTensor)
            assert held[0].placements == (Shard(0),)
            assert held[2].placements == (Shard(1),)
            results = [model(x) for model in (sharded, whole)]
            # In training, ranks that share a row each find a scale for their part.
            has_own_scales = training and recipe == "rowwise"
            assert relative_error(*results) < (0.06 if has_own_scales else 1e-3)
            if training:
                for result in results:
                    result.square().sum().backward()
                found = sharded[0].weight.grad.full_tensor()
                assert relative_error(found, whole[0].weight.grad) < (
                    0.08 if has_own_scales else 1e-2
                )


def reset(module):
    getattr(module, "reset_parameters", bool)()


def uneven_shards_in_mixed_precision(mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    whole = fp8gemm.nn.convert(torch.nn.Sequential(torch.nn.Linear(256, 131)), "rowwise")
    sharded = copy.deepcopy(whole)
    fully_shard(sharded[0], mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = torch.randn(8, 256).bfloat16()
    for _ in range(2):
        assert torch.equal(sharded(x), whole.bfloat16()(x))


def data_parallel():
    """The ranks begin with other weights."""
    for recipe, bias in (("rowwise", True), ("mxfp4", True), ("nvfp4", False)):
        torch.manual_seed(dist.get_rank())
        layers = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64, bias, dtype=torch.bfloat16)
        model = torch.nn.ModuleList(layers)
        model.forward = lambda x, layers=layers: layers[1](layers[0](x).bfloat16())
        fp8gemm.nn.convert(layers[1], recipe)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        parallel(torch.randn(8, 64)).sum().backward()
        assert isinstance(layers[1], fp8gemm.nn.Linear) and layers[1].is_frozen
        for own, error in ((layers[0].weight.grad, 0), (layers[1].weight.float(), 0.05)):
            dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own)
            assert relative_error(*both) <= error


def fully_sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    wide = torch.nn.Sequential(
        torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)
    )
    x = torch.randn(8, 256)
    for recipe in ("blockwise", "nvfp4"):
        whole = fp8gemm.nn.convert(copy.deepcopy(wide), recipe)
        sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
        assert len(sharded[0].frozen_weights()["weight"].codes) == 256
        assert torch.equal(sharded[0].weight.full_tensor(), whole[0].weight)
        own, rows = sharded[0].weight.to_local(), whole[0].weight.chunk(2)[mesh.get_local_rank()]
        for view in (torch.t, torch.flatten, lambda weight: weight[3:9, 5:]):
            assert torch.equal(view(own), view(rows))
        other = fully_shard(fp8gemm.nn.convert(copy.deepcopy(wide).apply(reset), recipe), mesh=mesh)
        other.load_state_dict(sharded.state_dict())
        assert torch.equal(other(x), whole(x))
        results = [model(x) for model in (sharded, whole)]
        assert torch.equal(*results)
        for result in results:
            result.square().sum().backward()
        assert torch.allclose(sharded[0].bias.grad.full_tensor(), whole[0].bias.grad)
    layer = expert_layer(40, 4, hidden=128, width=64)
    experts = fp8gemm.nn.Experts.quantized(
        *(w.float() for w in layer.exact), "blockwise", training=True
    )
    trained = fp8gemm.nn.convert(copy.deepcopy(wide), "blockwise", training=True)
    for whole, inputs in ((experts, (layer.x, layer.ids, layer.shares)), (trained, (x,))):
        sharded = fully_shard(copy.deepcopy(whole), mesh=mesh)
        for model in (sharded, whole):
            model(*inputs).square().sum().backward()
        for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
            assert torch.equal(ours.grad.full_tensor(), theirs.grad)
    with pytest.raises(ValueError, match="before fully_shard"):
        fp8gemm.nn.convert(fully_shard(wide, mesh=mesh), "rowwise")


def rank_main(rank, meeting_place):
    from torch.distributed.device_mesh import init_device_mesh

    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    products(mesh)
    layers(mesh)
    fully_sharded(mesh)
    uneven_shards_in_mixed_precision(mesh)
    data_parallel()
    dist.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, ((tmp_path / "meeting").as_uri(),), nprocs=2)
