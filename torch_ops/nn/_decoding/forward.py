"""Runs the model's own forward over whole prompts, and takes their keys and values."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

# The check's hooks and SDPA's switches are shared between threads.
FORWARD_LOCK = threading.RLock()
# cuDNN builds a plan for each new length, which only a long prompt pays back.
_LEAST_TOKENS_FOR_CUDNN = 4096


@contextlib.contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """Without gradients, and in the model's own dtype."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def run_forward(module: Module, input_ids: Tensor, caches: Sequence[Tensor]) -> Any:
    """Runs the module on the prompts, and fills the start of each ``[2, B, Hkv, S, D]`` cache."""
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    options = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
    with attention_backends(input_ids.shape[1]):
        return module(input_ids, use_cache=True, **{name: _writer_class()(caches)}, **options)


@contextlib.contextmanager
def attention_backends(tokens: int) -> Iterator[None]:
    """Turns cuDNN's attention off for a short prompt, if other back ends can take it."""
    backends = torch.backends.cuda
    with FORWARD_LOCK:
        has_cudnn = backends.cudnn_sdp_enabled()
        has_others = backends.flash_sdp_enabled() and backends.math_sdp_enabled()
        needs_cudnn = tokens >= _LEAST_TOKENS_FOR_CUDNN or not has_others
        backends.enable_cudnn_sdp(has_cudnn and needs_cudnn)
        try:
            yield
        finally:
            backends.enable_cudnn_sdp(has_cudnn)


@functools.cache
def _writer_class() -> type:
    from transformers import DynamicCache

    class CacheWriter(DynamicCache):
        """Looks like an empty cache to the model, and writes keys and values to ``targets``."""

        def __init__(self, targets: Sequence[Tensor]) -> None:
            super().__init__()
            self.targets = targets

        def update(
            self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
        ) -> tuple[Tensor, Tensor]:
            keys, values = self.targets[layer_idx].narrow(3, 0, key_states.shape[2])
            keys.copy_(key_states)
            values.copy_(value_states)
            return key_states, value_states

    return CacheWriter
