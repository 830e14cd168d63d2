"""``nn.Decoder``: the checks of its arguments, around a ``Runner``."""

import operator

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.nn._accelerate import check_flags, check_model
from torch_ops.nn._decoding.admission import admit
from torch_ops.nn._decoding.fingerprint import Fingerprint, memory_of, tensors_of
from torch_ops.nn._decoding.network import Network
from torch_ops.nn._decoding.prompts import compact
from torch_ops.nn._decoding.runner import Runner


class Decoder:
    """A transformers model's decode step as one CUDA graph, on the model's own parameters.

    On the CPU the same step runs without a graph. A decoder serves one thread at a time.

    Args:
        model: Llama, Mistral, Qwen2, Qwen3, Phi-3, Gemma 3, Qwen3-MoE, Mixtral or gpt-oss, dense or
            packed. It is not changed.
        batch_size: The number of sequences.
        max_length: The most tokens that a sequence can hold, without its padding.
        batch_invariant: Makes a sequence's logits depend on its own tokens alone. By default, as
            the model was accelerated or packed.

    Raises:
        CannotDecode: If the step would not compute what the model's forward does.
    """

    def __init__(
        self,
        model: Module,
        batch_size: int,
        max_length: int,
        *,
        batch_invariant: bool | None = None,
    ) -> None:
        check_model("Decoder", model)
        self._model = model
        self._batch_size = _positive("batch_size", batch_size)
        self._max_length = _positive("max_length", max_length)
        if batch_invariant is not None:
            check_flags("Decoder", batch_invariant=batch_invariant)
        network, fingerprint = admit(model)
        self._batch_invariant = (
            network.is_accelerated_invariant if batch_invariant is None else batch_invariant
        )
        self._longest: int | None = None  # Counted on the host, so that a step never waits.
        self._build(network, fingerprint)

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def max_length(self) -> int:
        return self._max_length

    @property
    def batch_invariant(self) -> bool:
        return self._batch_invariant

    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Starts new sequences, and returns their next token's float32 logits, ``[B, vocabulary]``.

        If the model has changed since the last call, the decoder is checked and built again.

        Args:
            input_ids: ``[B, T]``.
            attention_mask: ``[B, T]``, with zeros at the tokens to leave out, wherever they are.
        """
        _check_ids("Decoder.prefill", "input_ids", input_ids)
        if input_ids.dim() != 2 or len(input_ids) != self.batch_size:
            raise ValueError(
                f"Decoder.prefill: expected input_ids of shape [{self.batch_size}, T], "
                f"got {[*input_ids.shape]}"
            )
        mask = [*attention_mask.shape] if isinstance(attention_mask, Tensor) else attention_mask
        if attention_mask is not None and mask != [*input_ids.shape]:
            raise ValueError(
                f"Decoder.prefill: expected an attention_mask of shape {[*input_ids.shape]}, "
                f"got {mask}"
            )
        network, fingerprint = admit(self._model)
        prompts = compact(input_ids, attention_mask, network.device)
        if unfit := [each for each in prompts.lengths if not 0 < each <= self.max_length]:
            raise ValueError(
                f"Decoder.prefill: expected prompts of 1 to max_length={self.max_length} tokens, "
                f"got one of {unfit[0]}"
            )
        _check_range("Decoder.prefill", "input_ids", prompts.input_ids, network)
        self._longest = None
        if fingerprint != self._fingerprint:
            self._build(network, fingerprint)
        self._network = network
        self._runner.prefill(network, prompts)
        self._longest = max(prompts.lengths)
        return self._runner.buffers.logits.clone()

    def step(self, tokens: Tensor) -> Tensor:
        """Appends ``tokens``, ``[B]`` or ``[B, 1]``, and returns the next logits, as a new tensor.

        If the tokens are on the model's device, it does not synchronise.
        """
        _check_ids("Decoder.step", "tokens", tokens)
        if tokens.shape not in ((self.batch_size,), (self.batch_size, 1)):
            raise ValueError(
                f"Decoder.step: expected tokens of shape [{self.batch_size}], got {[*tokens.shape]}"
            )
        if self._longest is None:
            raise RuntimeError("Decoder.step: there are no sequences. Call prefill first.")
        if self._longest == self.max_length:
            raise RuntimeError(
                f"Decoder.step: a sequence already has max_length={self.max_length} tokens"
            )
        buffers = self._runner.buffers
        if tokens.is_cpu:  # Reading them from a GPU would wait for it.
            _check_range("Decoder.step", "tokens", tokens, self._network)
        buffers.tokens.copy_(tokens.flatten())
        # A step that fails halfway leaves a hole in the cache, so it ends the sequences.
        longest, self._longest = self._longest, None
        self._runner.step(self._network)
        self._longest = longest + 1
        return buffers.logits.clone()

    def _build(self, network: Network, fingerprint: Fingerprint) -> None:
        self._fingerprint: Fingerprint | None = None
        vars(self).pop("_runner", None)  # So that two caches are never held at once.
        self._network = network
        # The graph must not read freed memory if the model is moved or packed between two steps.
        self._weights = [
            memory_of(each).detach() for part in self._model.modules() for each in tensors_of(part)
        ]
        self._runner = Runner(network, self.batch_size, self.max_length, self.batch_invariant)
        self._fingerprint = fingerprint


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"Decoder: expected an int as {name}, got {value!r}")
    if value < 1:
        raise ValueError(f"Decoder: expected {name} >= 1, got {value}")
    return operator.index(value)


def _check_ids(function: str, name: str, ids: object) -> None:
    if not (isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32)):
        got = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"{function}: expected an int64 or int32 tensor as {name}, got {got}")


def _check_range(function: str, name: str, ids: Tensor, network: Network) -> None:
    for each in torch.stack(ids.aminmax()).tolist():
        if not 0 <= each < network.embedded_tokens:
            raise ValueError(
                f"{function}: expected {name} from 0 to {network.embedded_tokens - 1}, got {each}"
            )
