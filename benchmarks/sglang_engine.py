"""SGLang's side of serving.py."""

import multiprocessing.util
from typing import ClassVar

import serving

CACHED_TOKENS = 20480  # Enough for the largest case.
PREFILL_TOKENS = [32, 512, 2048, 4096, 8192]  # What the cases read at once.


class Sglang(serving.Engine):
    name = "sglang"
    dense_layers: ClassVar = []  # Its Qwen3-MoE has experts in every layer.

    def __init__(self, folder: str, is_tiny: bool, **options: object) -> None:
        import sglang

        self._engine = sglang.Engine(
            model_path=folder,
            dtype="bfloat16",
            load_format="auto" if is_tiny else "dummy",
            skip_tokenizer_init=True,
            disable_radix_cache=True,
            grammar_backend="none",
            context_length=64 if is_tiny else 4096,
            max_total_tokens=CACHED_TOKENS,
            mem_fraction_static=0.95,  # Only a bound, since the cache has a size.
            max_running_requests=max(serving.BATCHES),
            cuda_graph_bs_decode=serving.BATCHES,
            cuda_graph_bs_prefill=PREFILL_TOKENS,
            **options,
        )
        # A worker process waits for its children before it runs atexit's functions.
        self.close = multiprocessing.util.Finalize(self, self._engine.shutdown, exitpriority=0)

    def generate(self, prompts: serving.Prompts, written: int) -> None:
        sampling = {"temperature": 0, "max_new_tokens": written, "ignore_eos": True}
        self._engine.generate(input_ids=prompts, sampling_params=sampling)

    def log_probabilities(self, prompts: serving.Prompts) -> list[float]:
        outputs = self._engine.generate(
            input_ids=prompts,
            sampling_params={"max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=0,
        )
        return [
            value
            for output in outputs
            for value, *_ in output["meta_info"]["input_token_logprobs"][1:]
        ]


if __name__ == "__main__":
    serving.main(Sglang)
