"""fp8gemm behind diffusers' `from_pretrained` and `from_single_file`."""

import importlib.util as _util

try:
    import diffusers as _diffusers  # noqa: F401
except ImportError as error:
    raise ImportError("fp8gemm.diffusers needs diffusers: pip install diffusers") from error

from ._quantizer import Config
from ._takeover import install, uninstall

if _util.find_spec("transformers"):  # A pipeline's `quant_backend` has to be known to both.
    from .. import transformers as _transformers  # noqa: F401

__all__ = ["Config", "install", "uninstall"]
