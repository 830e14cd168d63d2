"""Greedy search and sampling on a runner, with the results of transformers' own loop."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.nn._decoding.fingerprint import Fingerprint
from torch_ops.nn._decoding.graph import CAPTURE_LOCK
from torch_ops.nn._decoding.network import Network
from torch_ops.nn._decoding.progress import Progress
from torch_ops.nn._decoding.prompts import compact
from torch_ops.nn._decoding.refusals import CannotDecode
from torch_ops.nn._decoding.spares import borrowed_runner

# transformers is renaming the first to the second.
CACHE_NAMES = ("past_key_values", "cache")
_SERVED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_NAMES}

_Record = tuple[Tensor, ...] | None  # One for each step, if the caller asked for them.


class Loop:
    """transformers' ``custom_generate``. It raises ``CannotDecode`` only before it has begun."""

    def __init__(
        self, network: Network, fingerprint: Fingerprint, invariant: bool, streamer: Any
    ) -> None:
        self.network, self.fingerprint = network, fingerprint
        self.invariant, self.streamer = invariant, streamer
        self.has_begun = False

    def __call__(
        self,
        model: Module,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        network, config = self.network, generation_config
        _refuse_unserved(network, input_ids, config, model_kwargs)
        prompts = compact(input_ids, model_kwargs.get("attention_mask"), network.device)
        progress = Progress(stopping_criteria, config, input_ids, self.streamer)
        batch_size, width = input_ids.shape
        capacity = max(prompts.lengths) + progress.max_length - width - 1
        _refuse_forgetful_cache(network, capacity, model_kwargs)
        scores: _Record = () if config.return_dict_in_generate and config.output_scores else None
        all_logits: _Record = (
            () if config.return_dict_in_generate and config.output_logits else None
        )
        outlives_step = bool(logits_processor) or scores is not None or all_logits is not None

        with borrowed_runner(
            model, network, self.fingerprint, batch_size, capacity, self.invariant
        ) as runner:
            self.has_begun = True
            if self.streamer is not None:
                self.streamer.put(input_ids.cpu())
            runner.prefill(network, prompts)
            tokens = runner.buffers.tokens
            for length in range(width + 1, progress.max_length + 1):
                logits = runner.buffers.logits.clone() if outlives_step else runner.buffers.logits
                processed = logits_processor(input_ids, logits)
                scores, all_logits = _with(scores, processed), _with(all_logits, logits)
                if config.do_sample:
                    with CAPTURE_LOCK:
                        tokens.copy_(torch.multinomial(processed.softmax(-1), 1)[:, 0])
                else:
                    _argmax(processed, out=tokens)
                progress.pad(tokens)
                input_ids = torch.cat([input_ids, tokens[:, None]], 1)
                progress.send(tokens, input_ids, scores)
                # Only this step runs ahead of the decision to stop. So processors, criteria and
                # the generator are used exactly as often as in transformers' loop.
                if length < progress.max_length:
                    runner.step(network)
                if progress.receive():
                    break
            if self.streamer is not None:
                self.streamer.end()
            if not config.return_dict_in_generate:
                return input_ids
            caches = {name: model_kwargs[name] for name in CACHE_NAMES if name in model_kwargs}
            paddings = [width - each for each in prompts.lengths]
            for cache in caches.values():
                if cache is not None:
                    _export(runner.buffers.caches, paddings, input_ids.shape[1] - 1, cache)

        from transformers.generation.utils import GenerateDecoderOnlyOutput

        fields: dict[str, Any] = {"sequences": input_ids, "scores": scores, "logits": all_logits}
        return GenerateDecoderOnlyOutput(**fields, **caches)


def _refuse_unserved(
    network: Network, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]
) -> None:
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise CannotDecode(f"{mode.replace('_', ' ')} is not served")
    for name, value in model_kwargs.items():
        is_text = name == "token_type_ids" and isinstance(value, Tensor) and not value.any()
        is_off = value is None or (value is False and name.startswith("output_"))
        if not (name in _SERVED_INPUTS or is_off or is_text):
            raise CannotDecode(f"the argument {name} is not served")
    if input_ids.device != network.device:
        raise CannotDecode(f"the input is on {input_ids.device}, and the model on {network.device}")
    if not input_ids.numel():
        raise CannotDecode("the input is empty")
    if (mask := model_kwargs.get("attention_mask")) is not None:
        # Other padding counts in transformers' windows and positions, and the cache has none.
        is_token = mask.cpu() != 0
        if not (
            mask.shape == input_ids.shape
            and is_token[:, -1].all()
            and (is_token[:, 1:] >= is_token[:, :-1]).all()
        ):
            raise CannotDecode("the attention mask is not that of padding on the left")


def _refuse_forgetful_cache(network: Network, tokens: int, model_kwargs: dict[str, Any]) -> None:
    """transformers' cache obeys a config's window even where the model's forward does not."""
    window = getattr(network.trunk.config, "sliding_window", None)
    if not window or tokens <= window:
        return
    for name in CACHE_NAMES:
        slides = getattr(model_kwargs.get(name), "is_sliding", ())
        for (attention, _), is_sliding in zip(network.layers, slides, strict=False):
            if is_sliding and attention.window is None:
                raise CannotDecode(
                    f"transformers' cache keeps only the last {window} tokens, as the config says, "
                    "while the model's forward has no such window"
                )


def _with(earlier: _Record, latest: Tensor) -> _Record:
    return None if earlier is None else (*earlier, latest)


def _argmax(scores: Tensor, out: Tensor) -> None:
    """``argmax`` in two stages, since PyTorch gives a whole row to one SM. Ties go to the first."""
    vocabulary = scores.shape[1]
    width = math.gcd(vocabulary, 256)
    if width < 32 or vocabulary < 2**16:
        torch.argmax(scores, 1, out=out)
        return
    maxima, places = scores.unflatten(1, (-1, width)).max(2)
    piece = maxima.argmax(1, keepdim=True)
    torch.add(places.gather(1, piece)[:, 0], piece[:, 0], alpha=width, out=out)


def _export(caches: list[Tensor], paddings: list[int], width: int, target: Any) -> None:
    """Fills transformers' empty cache, with its padding, so that the caller can go on from it."""
    device = caches[0].device
    positions = torch.arange(width, device=device) - torch.tensor(paddings, device=device)[:, None]
    indices = positions.clamp(min=0)[None, :, None, :, None]
    for layer, cache in enumerate(caches):
        padded = cache.gather(3, indices.expand(*cache.shape[:3], width, cache.shape[4]))
        target.update(padded[0], padded[1], layer)
