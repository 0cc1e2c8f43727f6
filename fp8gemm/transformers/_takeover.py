"""Has transformers' loader put FP8 and FP4 checkpoints into our layers."""

from __future__ import annotations

import copy
import functools
import re
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, modeling_utils
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints.files import Files, Unserved, read_object
from .._checkpoints.formats import BY_METHOD
from .._checkpoints.names import Names
from .._checkpoints.plan import Batch, Plan
from .._checkpoints.settings import (
    SIDE_FILE,
    check_settings,
    find_settings,
    has_float_weights,
    in_one_form,
)
from .._checkpoints.stacks import has_separate_wide_experts
from .._integrations.patches import ConfigReader, wrap
from ..nn._checkpoint import finish_layers, place
from ._base import Quantizer, as_parts

_MARK = "fp8gemm_unit_"
_MAPPINGS: Any = (AUTO_QUANTIZER_MAPPING, AUTO_QUANTIZATION_CONFIG_MAPPING)
_replaced: dict[str, list[Any]] = {}  # transformers' own quantiser and config, by method.
_undoings: list[Callable[[], None]] = []
_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_TOLERATED = tuple(
    f"_raise_exceptions_for_{x}" for x in ("missing_entries", "connection_errors", "gated_repo")
)


def install() -> None:
    """From now on, `from_pretrained` loads FP8 and FP4 checkpoints onto fp8gemm's kernels."""
    for method in BY_METHOD:
        if method not in _replaced:
            quantizer, config = _replaced[method] = [mapping.get(method) for mapping in _MAPPINGS]
            _MAPPINGS[0][method] = functools.partial(_quantizer_for, quantizer)
            _MAPPINGS[1][method] = ConfigReader(config, _read_config)
    if not _undoings:
        _undoings.append(wrap(PreTrainedModel, "from_pretrained", _from_pretrained))
        _undoings.append(wrap(modeling_utils, "get_hf_quantizer", _with_modelopts_settings))


def uninstall() -> None:
    """Gives those checkpoints back to transformers' own layers."""
    while _undoings:
        _undoings.pop()()
    while _replaced:
        method, originals = _replaced.popitem()
        for mapping, original in zip(_MAPPINGS, originals, strict=True):
            del mapping[method]
            if original is not None:
                mapping[method] = original


@dataclass
class _Attempt:
    """One call of `from_pretrained`."""

    name: Any
    keywords: dict[str, Any]
    is_ours: bool = True
    has_other_reader: bool = False  # Without one, transformers would take codes for values.


def _from_pretrained(original: Any, cls: type, *given: Any, **named: Any) -> Any:
    """What we do not serve shows before any weights are read, so trying costs little."""
    name = given[0] if given else named.get("pretrained_model_name_or_path")
    token = _attempt.set(attempt := _Attempt(name, named))
    try:
        return original(cls, *given, **named)
    except Unserved as reason:
        if not attempt.has_other_reader:
            raise
        warnings.warn(f"fp8gemm leaves this model to transformers: {reason}", stacklevel=3)
        attempt.is_ours = False
        result = original(cls, *given, **named)
        for module in (result[0] if isinstance(result, tuple) else result).modules():
            vars(module)["_fp8gemm_left"] = f"transformers runs it: {reason}"
        return result
    finally:
        _attempt.reset(token)


def _with_modelopts_settings(
    original: Any, config: Any, asked: Any, *given: Any, **named: Any
) -> Any:
    """They may be in a form that transformers does not know, or in a file of their own."""
    owners = config, config.get_text_config(decoder=True)
    settings = next(filter(None, (getattr(c, "quantization_config", None) for c in owners)), None)
    if settings is None and asked is None and (attempt := _attempt.get()) and attempt.name:
        options = {key: attempt.keywords[key] for key in _HUB_OPTIONS if key in attempt.keywords}
        options |= dict.fromkeys(_TOLERATED, False)
        if path := cached_file(attempt.name, SIDE_FILE, **options):
            settings = read_object(Path(path))
    if isinstance(settings, dict) and (usual := in_one_form(settings)) != settings:
        config.quantization_config = usual
    return original(config, asked, *given, **named)


def _quantizer_for(original: Any, config: Any, **keywords: Any) -> Any:
    is_ours = keywords.get("pre_quantized", True) and not getattr(config, "dequantize", False)
    if (attempt := _attempt.get()) is not None:
        is_ours, attempt.has_other_reader = is_ours and attempt.is_ours, original is not None
    if original is None or (is_ours and has_float_weights(config.to_dict())):
        return _Loading(config, **keywords)
    return original(config, **keywords)


def _read_config(original: Any, settings: dict[str, Any]) -> Any:
    """transformers has no class for some formats, and others need their own library."""
    try:
        if original is not None:
            return original.from_dict(settings)
    except ImportError:
        if not has_float_weights(settings) or not getattr(_attempt.get(), "is_ours", True):
            raise
    return _AsStored(settings)


class _AsStored(QuantizationConfigMixin):
    def __init__(self, settings: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(settings))


class _Loading(Quantizer):
    _pending: Any = None

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        paths = [Path(path) for path in keywords.get("checkpoint_files") or ()]
        if not paths or any(path.suffix != ".safetensors" for path in paths):
            raise Unserved("fp8gemm loads quantised weights only from safetensors files")
        folder, given = paths[0].parent, self.quantization_config.to_dict()
        try:  # transformers' classes drop what they do not know.
            stored, source = find_settings(folder)
            chosen = {k: v for k, v in given.items() if k == "activation_scale_ub"}
            given = stored | chosen
        except ValueError:
            source = folder
        self._options = check_settings(given, source)
        self._pending = model, (files := Files(folder, paths)), given, folder
        if has_separate_wide_experts(files):
            super()._convert_model_for_quantization(model)  # type: ignore[no-untyped-call]

    def _convert_model_for_quantization(self, model: Any) -> None:
        """transformers would take Llama 4's stacks of experts apart."""

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """This is the first time that all renamings are known, the caller's too."""
        if self._pending is None:
            return weight_conversions
        (model, files, settings, folder), self._pending = self._pending, None
        names = Names(model, weight_conversions)
        plan = Plan(model, files, names, settings, self._options)
        batches = [
            (batch, next(iter(o))) for batch, o in zip(plan.batches, plan.outline, strict=True)
        ]
        for key in files.stale - plan.taken:  # transformers would take whichever copy comes last.
            if (target := names.target(key)) is not None:
                batches.append((_unchanged(key, target, model, files), target.name))
        for outline in plan.outline:
            if not plan.is_wide(outline):
                place(model, outline)
        finish_layers(model, plan, plan.origin_of(model, folder))
        self._open(model)
        route = _Route(batches, files)
        return [_Marking(route), _Building(route), *weight_conversions]

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        if isinstance(converter, _Building):
            return None
        return super().get_new_dtype(converter, param, dtype)


def _unchanged(key: str, target: Any, model: Any, files: Files) -> Batch:
    if target.converter is not None:
        raise files.error(key, "has a stale copy in another file; remove that")
    dtype = model.get_parameter_or_buffer(target.name).dtype
    return Batch([key], lambda read: {target.name: read(key).to(dtype)})


class _Route:
    """transformers copies a converter for every key, and all copies share this."""

    def __init__(self, batches: list[tuple[Batch, str]], files: Files) -> None:
        self.batches, self.files = batches, files
        self.numbers = {key: n for n, (batch, _) in enumerate(batches) for key in batch.keys}
        self.by_name = {name: batch for batch, name in batches}

    def __deepcopy__(self, memo: Any) -> _Route:
        return self


class _Marking(WeightRenaming):
    """Hides our keys from the model's own renamings and converters."""

    def __init__(self, route: _Route) -> None:
        super().__init__(_MARK, _MARK)
        self._route = route

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        number = self._route.numbers.get(source_key)
        return (source_key, None) if number is None else (f"{_MARK}{number}", _MARK)


class _Building(WeightConverter):
    """Collects a batch's tensors, which the loader reads and moves, and builds it."""

    def __init__(self, route: _Route) -> None:
        super().__init__(_MARK, _MARK, [_Nothing()])
        self._route = route
        self._arriving: dict[str, Any] = {}

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        match = re.search(rf"{_MARK}(\d+)", source_key)
        return (
            (source_key, None) if match is None else (self._route.batches[int(match[1])][1], _MARK)
        )

    def add_tensor(
        self, target_key: str, source_key: str, source_pattern: str, future: Any
    ) -> None:
        self._arriving[source_key] = future

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        files, arriving, self._arriving = self._route.files, self._arriving, {}

        def read(key: str) -> Tensor:
            coming, stored = arriving[key], files.tensors[key]
            tensor: Tensor = coming.result() if isinstance(coming, Future) else coming()
            if tensor.shape != stored.shape and key not in files.stale:
                raise files.error(key, "cannot be sharded while it loads")
            is_as_stored = tensor.dtype == stored.dtype and key not in files.stale
            return tensor if is_as_stored else stored.to(tensor.device)

        return as_parts(self._route.by_name[layer_name].build(read))


class _Nothing(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        return input_dict
