"""The harness of ``python -m torch_ops bench``, which a checkout's benchmarks use too."""
