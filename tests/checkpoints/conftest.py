import pytest
import torch

import fp8gemm


@pytest.fixture(params=["load_checkpoint", "from_pretrained"])
def load(request):
    from model_cases import blank, pretrained  # It skips without transformers.

    def through_transformers(folder, device="cpu", **options):
        fp8gemm.transformers.install()
        return pretrained(folder, **{"device_map": device, "dtype": torch.bfloat16} | options)

    def into_a_model(folder, device="cpu"):
        return fp8gemm.nn.load_checkpoint(blank(folder), folder).to(device)

    yield through_transformers if request.param == "from_pretrained" else into_a_model
    fp8gemm.transformers.uninstall()
