"""Follows a generation on the host: which sequences have ended, and what the streamer gets."""

from typing import Any

import torch
from torch import Tensor


class Progress:
    """``send`` queues a token's way to the host, and ``receive`` waits for it.

    The loop queues the next step between the two, so the GPU has work while the host decides.
    """

    def __init__(self, criteria: Any, config: Any, input_ids: Tensor, streamer: Any) -> None:
        from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

        # The length and EOS criteria are evaluated on the host, which saves their kernels.
        self.max_length = max(
            min(each.max_length for each in criteria if type(each) is MaxLengthCriteria),
            input_ids.shape[1] + 1,
        )
        ends = [each.eos_token_id for each in criteria if type(each) is EosTokenCriteria]
        self._end_tokens = {token for each in ends for token in each.flatten().tolist()}
        self._other_criteria = StoppingCriteriaList(
            each for each in criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria)
        )
        self._pad_token = _pad_token(criteria, config)
        self._streamer, self._device = streamer, input_ids.device
        self._is_cuda = input_ids.is_cuda
        self._arrived = torch.cuda.Event() if self._is_cuda else None
        self._tokens = self._on_host([0] * len(input_ids), torch.int64)
        self._stops = self._on_host([False] * len(input_ids), torch.bool)
        self._has_ended = [False] * len(input_ids)
        self._ended_on_device: Tensor | None = None

    def pad(self, tokens: Tensor) -> None:
        """Overwrites the tokens of the sequences that have ended with the padding token."""
        if self._ended_on_device is not None and self._pad_token is not None:
            tokens.masked_fill_(self._ended_on_device, self._pad_token)

    def send(self, tokens: Tensor, input_ids: Tensor, scores: tuple[Tensor, ...] | None) -> None:
        if self._other_criteria:
            self._stops.copy_(self._other_criteria(input_ids, scores), non_blocking=True)
        self._tokens.copy_(tokens, non_blocking=True)
        if self._arrived is not None:
            self._arrived.record(torch.cuda.current_stream(self._device))

    def receive(self) -> bool:
        """Whether every sequence has ended."""
        if self._arrived is not None:
            self._arrived.synchronize()
        tokens = self._tokens.tolist()
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        rows = zip(self._has_ended, self._stops.tolist(), tokens, strict=True)
        has_ended = [before or stops or token in self._end_tokens for before, stops, token in rows]
        if has_ended != self._has_ended:
            self._has_ended = has_ended
            mask = self._on_host(has_ended, torch.bool)
            self._ended_on_device = mask.to(self._device, non_blocking=True)
        return all(has_ended)

    def _on_host(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        """Pinned, so that a copy from or to it does not wait for the queued step."""
        tensor = torch.tensor(values, dtype=dtype, device="cpu")
        return tensor.pin_memory() if self._is_cuda else tensor


def _pad_token(criteria: Any, config: Any) -> int | None:
    """As in transformers, an ended sequence writes on unless some criterion has an EOS token."""
    ends = [each.eos_token_id for each in criteria if hasattr(each, "eos_token_id")]
    if not ends:
        return None
    candidates = (config.pad_token_id, config.eos_token_id, *ends)
    return int(torch.as_tensor(next(each for each in candidates if each is not None)).flatten()[0])
