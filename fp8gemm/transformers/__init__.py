"""fp8gemm behind transformers' `from_pretrained`."""

try:
    import transformers as _transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fp8gemm.transformers needs transformers: pip install transformers"
    ) from error

from ._quantizing import Config
from ._takeover import install, uninstall

__all__ = ["Config", "install", "uninstall"]
