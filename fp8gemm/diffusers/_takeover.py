"""Has diffusers' loaders put published FP8 and FP4 files into our layers."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from diffusers.loaders.single_file_model import FromOriginalModelMixin
from diffusers.loaders.single_file_utils import load_single_file_checkpoint
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from .._checkpoints.diffusion import Published
from .._checkpoints.files import Unserved
from .._checkpoints.settings import check_settings
from .._integrations.patches import ConfigReader, wrap
from ._quantizer import AsStored

_log = logging.getLogger("fp8gemm")
_undoings: list[Callable[[], object]] = []


def install() -> None:
    """From now on, the files of ComfyUI, BFL and ModelOpt load onto fp8gemm's kernels."""
    if not _undoings:
        configs: dict[str, Any] = AUTO_QUANTIZATION_CONFIG_MAPPING
        configs["modelopt"] = ConfigReader(original := configs["modelopt"], _read_modelopt)
        _undoings.append(lambda: configs.update(modelopt=original))
        _undoings.append(wrap(FromOriginalModelMixin, "from_single_file", _single_file))


def uninstall() -> None:
    """Gives those files back to diffusers."""
    while _undoings:
        _undoings.pop()()


def _read_modelopt(original: Any, settings: dict[str, Any]) -> Any:
    """diffusers' own settings for it have no quant_algo, and go with a pickle of its state."""
    if "quant_algo" not in settings:
        return original.from_dict(settings)
    check_settings(settings, "the model's config")
    return AsStored(settings)


def _single_file(
    original: Any, cls: type, pretrained_model_link_or_path_or_dict: Any = None, **named: Any
) -> Any:
    source, given = pretrained_model_link_or_path_or_dict, named.get("quantization_config")
    may_be_ours = given is None or given.quant_method in ("comfy", "bfl")
    if may_be_ours and source is not None:
        tensors = source
        if not isinstance(source, dict):
            wanted = inspect.signature(load_single_file_checkpoint).parameters
            options = {name: value for name, value in named.items() if name in wanted}
            tensors = load_single_file_checkpoint(source, **options)
        name = "the checkpoint" if tensors is source else source
        try:
            if Published(tensors, name, getattr(tensors, "metadata", {})).has_scales:
                dtype = getattr(given, "compute_dtype", torch.bfloat16)
                named |= {"quantization_config": AsStored({}, dtype), "low_cpu_mem_usage": True}
        except Unserved as reason:
            _log.info("%s is left to diffusers, because %s", name, reason)
        source = tensors
    return original(cls, source, **named)
