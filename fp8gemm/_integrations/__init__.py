"""fp8gemm behind the interfaces of other libraries."""
