"""One class for each published format. A model is saved in the first that is for its layers."""

from .compressed_tensors import CompressedTensors
from .fbgemm import Fbgemm
from .fine_grained import FineGrained
from .gpt_oss import GptOss
from .modelopt import ModelOpt

FORMATS = (GptOss(), ModelOpt(), FineGrained(), Fbgemm(), CompressedTensors())
BY_METHOD = {method: each for each in FORMATS for method in each.methods}
