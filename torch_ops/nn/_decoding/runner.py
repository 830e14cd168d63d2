"""Runs prompts and steps on one cache."""

import functools

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from torch_ops.nn._decoding.forward import inference, run_forward
from torch_ops.nn._decoding.graph import capture
from torch_ops.nn._decoding.network import Network
from torch_ops.nn._decoding.prompts import Prompts
from torch_ops.nn._decoding.refusals import CannotDecode
from torch_ops.nn._decoding.rotation import fill_table
from torch_ops.nn._decoding.short_prefill import is_short, run_short
from torch_ops.nn._decoding.step import Buffers, head, step


class Runner:
    """A cache and the step's graph. Both methods fill ``buffers.logits``, and check no argument.

    It keeps no reference to the model, so each call passes a network of the same fingerprint.
    """

    def __init__(
        self,
        network: Network,
        batch_size: int,
        capacity: int,
        invariant: bool,
        retired: CUDAGraph | None = None,
    ) -> None:
        if capacity > network.most_tokens:
            raise CannotDecode(
                f"the model's RoPE changes its frequencies beyond {network.most_tokens} tokens, "
                f"and {capacity} were asked for"
            )
        self.invariant, self.graph = invariant, None
        # A tensor that is made in inference mode could not be written outside it.
        with torch.inference_mode(False), inference(network.device):
            self.buffers = Buffers(network, batch_size, capacity)
            if network.device.type == "cuda":
                run = functools.partial(step, network, self.buffers, invariant)
                self.graph = capture(run, network.device, retired)

    def prefill(self, network: Network, prompts: Prompts) -> None:
        buffers, (input_ids, lengths) = self.buffers, prompts
        buffers.lengths.copy_(torch.tensor(lengths, device="cpu"))
        with inference(network.device):
            for rope, table in zip(network.ropes, buffers.rotations, strict=True):
                fill_table(rope, table)
            if self.invariant:  # PyTorch's kernels then see only the prompt's own shape.
                rows = [slice(row, row + 1) for row in range(len(lengths))]
            else:
                rows = [slice(None)]
            last = [
                self._run(network, input_ids[each, : max(lengths[each])], each) for each in rows
            ]
            head(network, torch.cat(last), self.invariant, out=buffers.logits)

    def _run(self, network: Network, input_ids: Tensor, rows: slice) -> Tensor:
        """The normalised state of each sequence's last token."""
        caches = [cache[:, rows] for cache in self.buffers.caches]
        if is_short(network, input_ids):
            states = run_short(network, input_ids, caches, self.buffers.rotations, self.invariant)
        else:
            states = run_forward(network.trunk, input_ids, caches).last_hidden_state
        last = self.buffers.lengths[rows].long() - 1
        return states[torch.arange(len(states), device=states.device), last]

    def step(self, network: Network) -> None:
        """Appends ``buffers.tokens``."""
        if self.graph is not None:
            self.graph.replay()
        else:
            with inference(network.device):
                step(network, self.buffers, self.invariant)
