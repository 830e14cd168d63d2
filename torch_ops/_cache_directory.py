"""Where tuning results, compiled kernels and rebuilt glue are kept."""

import os
from pathlib import Path


def cache_directory() -> Path:
    if directory := os.environ.get("TORCH_OPS_CACHE_DIR"):
        return Path(os.path.expanduser(directory))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torch_ops"
