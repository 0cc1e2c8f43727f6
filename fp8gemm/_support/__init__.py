"""Settings, files, and what fp8gemm needs of torch's private parts."""
