"""One folder for each family of ops, with its calls, checks, lowering, reference and self-check."""

from .._core.kernels import instance
from .._core.runtime import first_use, registry
from .experts.self_check import check_expert_kernels
from .matmul.self_check import check_product_kernel
from .norm.self_check import check_norm_kernels
from .quantize.self_check import check_quantizers
from .training.self_check import check_training_quantizers
from .unpack.self_check import check_unpackers

first_use.CHECKS |= {
    instance.Kernel: check_product_kernel,
    instance.Quantizers: check_quantizers,
    instance.NormKernel: check_norm_kernels,
    instance.ExpertKernels: check_expert_kernels,
    instance.TrainingQuantizers: check_training_quantizers,
    instance.Unpackers: check_unpackers,
}
registry.COMPILER_RULES += [f"{__name__}.{family}.inductor" for family in ("quantize", "training")]
registry.LATE_RULES["torch.distributed.tensor"] = f"{__name__}.sharding"
registry.register_rules()
