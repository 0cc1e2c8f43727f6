"""Tiny pipelines of diffusers, which take their prompts as embeddings."""

import functools
from typing import NamedTuple

import pytest
import torch

diffusers = pytest.importorskip("diffusers", "0.44")
BF16 = torch.bfloat16
KINDS = ("flux", "flux2", "qwen", "wan", "sd3", "sdxl")
_HEADS = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 1}
_TEXT = {"joint_attention_dim": 32}
_STATISTICS = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
_VIDEO = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, **_STATISTICS}
_IMAGE = {"block_out_channels": (8,), "norm_num_groups": 1, "latent_channels": 4}
_ONE_BLOCK = {"down_block_types": ("DownEncoderBlock2D",), "up_block_types": ("UpDecoderBlock2D",)}
_FLOW = {"scaling_factor": 1.0, "shift_factor": 0.0}


class Case(NamedTuple):
    pipeline: str
    denoiser: str
    sizes: dict
    vae: str
    vae_sizes: dict
    absent: tuple[str, ...]  # Text encoders and tokenizers.
    call: dict


def _encoders(count):
    return tuple(f"{n}{s}" for s in ("", "_2", "_3")[:count] for n in ("text_encoder", "tokenizer"))


CASES = {
    "flux": Case(
        *("FluxPipeline", "FluxTransformer2DModel"),
        {**_HEADS, **_TEXT, "num_single_layers": 1, "in_channels": 16}
        | {"pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)},
        *("AutoencoderKL", _IMAGE | _FLOW, _encoders(2), {"pooled_prompt_embeds": (1, 32)}),
    ),
    "flux2": Case(
        *("Flux2Pipeline", "Flux2Transformer2DModel"),
        {**_HEADS, **_TEXT, "num_single_layers": 1, "in_channels": 16, "axes_dims_rope": (8,) * 4},
        *("AutoencoderKLFlux2", _IMAGE | _ONE_BLOCK, _encoders(1), {}),
    ),
    "qwen": Case(
        *("QwenImagePipeline", "QwenImageTransformer2DModel"),
        {**_HEADS, **_TEXT, "in_channels": 16, "out_channels": 4, "axes_dims_rope": (8, 12, 12)},
        *("AutoencoderKLQwenImage", _VIDEO | {"temperal_downsample": [False]}, _encoders(1), {}),
    ),
    "wan": Case(
        *("WanPipeline", "WanTransformer3DModel"),
        {**_HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 256},
        "AutoencoderKLWan",
        _VIDEO | {"temperal_downsample": [True], "scale_factor_spatial": 2},
        *(_encoders(1), {"num_frames": 1}),
    ),
    "sd3": Case(
        *("StableDiffusion3Pipeline", "SD3Transformer2DModel"),
        {**_HEADS, **_TEXT, "num_layers": 2, "in_channels": 4, "out_channels": 4}
        | {"caption_projection_dim": 128, "pooled_projection_dim": 32, "pos_embed_max_size": 16},
        *("AutoencoderKL", _IMAGE | _FLOW, _encoders(3), {"pooled_prompt_embeds": (1, 32)}),
    ),
    "sdxl": Case(
        *("StableDiffusionXLPipeline", "UNet2DConditionModel"),
        {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32}
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "sample_size": 16}
        | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "use_linear_projection": True}
        | {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
        | {"projection_class_embeddings_input_dim": 80, "attention_head_dim": 2},
        *("AutoencoderKL", _IMAGE, _encoders(2), {"pooled_prompt_embeds": (1, 32)}),
    ),
}


def denoiser_name(kind):
    return "unet" if kind == "sdxl" else "transformer"


def denoiser_of(pipeline):
    return getattr(pipeline, "unet", None) or pipeline.transformer


def tiny_denoiser(kind, **changes):
    case = CASES[kind]
    torch.manual_seed(0)
    return getattr(diffusers, case.denoiser)(**case.sizes | changes).to(BF16).eval()


def tiny_pipeline(kind, denoiser=None):
    case = CASES[kind]
    parts = dict.fromkeys(case.absent) | {denoiser_name(kind): denoiser or tiny_denoiser(kind)}
    torch.manual_seed(1)
    parts["vae"] = getattr(diffusers, case.vae)(**case.vae_sizes).to(BF16).eval()
    scheduler = "Euler" if kind == "sdxl" else "FlowMatchEuler"
    parts["scheduler"] = getattr(diffusers, f"{scheduler}DiscreteScheduler")()
    return getattr(diffusers, case.pipeline)(**parts)


def load_pipeline(kind, folder, **options):
    case = CASES[kind]
    load = functools.partial(getattr(diffusers, case.pipeline).from_pretrained, torch_dtype=BF16)
    return load(folder, **dict.fromkeys(case.absent), **options)


def picture(kind, pipeline, size=16, **options):
    """Two steps, and the decoder."""
    generator, device = torch.Generator().manual_seed(0), pipeline._execution_device
    given = {"prompt_embeds": (1, 6, 32)} | CASES[kind].call
    inputs = {
        name: torch.randn(each, generator=generator).to(device, BF16)
        if isinstance(each, tuple)
        else each
        for name, each in given.items()
    }
    pipeline.set_progress_bar_config(disable=True)
    options |= {"num_inference_steps": 2, "output_type": "pt", "return_dict": False}
    options |= {"true_cfg_scale" if kind == "qwen" else "guidance_scale": 1.0}
    result = pipeline(**inputs, height=size, width=size, generator=generator, **options)[0]
    result = result.double().cpu()
    return result - result.mean((-2, -1), keepdim=True)
