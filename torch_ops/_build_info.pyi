TORCH_VERSION: str
CUDA_VERSION: str  # Empty in a build without nvcc.
CUDA_TARGETS: str
CUDA_OPS: bool
