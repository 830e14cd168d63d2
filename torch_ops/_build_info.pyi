TORCH_VERSION: str  # These three are of the PyTorch that _ops was built for, if there was one.
TORCH_COMMIT: str
TORCH_CUDA_VERSION: str
CUDA_VERSION: str  # Empty in a build without nvcc.
CUDA_TARGETS: str
CUDA_OPS: bool
