"""vLLM's side of serving.py."""

import os
from typing import Any, ClassVar

import serving


class Vllm(serving.Engine):
    name = "vllm"
    dense_layers: ClassVar = [0]

    def __init__(self, folder: str, is_tiny: bool) -> None:
        # Every round then has the same batches, so that only the first makes DeepGEMM compile.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        self._sampling = vllm.SamplingParams
        self._engine = vllm.LLM(
            folder,
            dtype="bfloat16",
            load_format="auto" if is_tiny else "dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=64 if is_tiny else 4096,
            kv_cache_memory_bytes=1 << 26 if is_tiny else 2 << 30,
            gpu_memory_utilization=0.05,  # Only checked, since the cache has a size.
            max_num_seqs=max(serving.BATCHES),
            compilation_config={"cudagraph_capture_sizes": serving.BATCHES},
        )

    def generate(self, prompts: serving.Prompts, written: int) -> None:
        self._run(prompts, temperature=0, max_tokens=written, ignore_eos=True)

    def log_probabilities(self, prompts: serving.Prompts) -> list[float]:
        return [
            choices[token].logprob
            for output in self._run(prompts, max_tokens=1, prompt_logprobs=0)
            for token, choices in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
            if choices is not None
        ]

    def _run(self, prompts: serving.Prompts, **sampling: object) -> Any:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        settings = self._sampling(detokenize=False, **sampling)
        return self._engine.generate(requests, settings, use_tqdm=False)


if __name__ == "__main__":
    serving.main(Vllm)
