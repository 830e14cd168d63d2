"""``model.generate`` on our loop, or on transformers' where ours would not do the same."""

import inspect
import re
import warnings
import weakref
from typing import Any

from torch.nn import Module

from torch_ops._ops import Backend
from torch_ops._route import route_for
from torch_ops.nn._accelerate import check_flags, check_model
from torch_ops.nn._decoding.admission import admit
from torch_ops.nn._decoding.families import family_of
from torch_ops.nn._decoding.loop import CACHE_NAMES, Loop
from torch_ops.nn._decoding.refusals import CannotDecode

_UNSERVED_ARGUMENTS = ("assistant_model", "custom_generate", "position_ids", *CACHE_NAMES)
_UNSERVED_SETTINGS = ("synced_gpus", "token_healing", "prefill_chunk_size")
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window")

_WARNED: weakref.WeakKeyDictionary[Module, set[str]] = weakref.WeakKeyDictionary()


def generate(model: Module, *args: Any, batch_invariant: bool | None = None, **kwargs: Any) -> Any:
    """``model.generate(*args, **kwargs)``, with each step as one CUDA graph, as in ``Decoder``.

    What that cannot serve runs transformers' own loop, and a warning says why, once for each model
    and reason.

    Args:
        model: A transformers model, dense or packed. It is not changed.
        batch_invariant: Makes a prompt's logits depend on that prompt alone. By default, as the
            model was accelerated or packed. With True, what cannot be served raises
            ``CannotDecode``, since transformers' loop would not keep that promise.
    """
    check_model("nn.generate", model)
    if batch_invariant is not None:
        check_flags("nn.generate", batch_invariant=batch_invariant)
    stock_generate: Any = getattr(model, "generate", None)
    if stock_generate is None:
        raise TypeError(f"nn.generate: expected a model with generate, got {type(model).__name__}")
    loop = None
    try:
        family_of(model)
        arguments = _by_name(model, args, kwargs)
        _refuse_unserved(model, arguments)
        network, fingerprint = admit(model)
        invariant = network.is_accelerated_invariant if batch_invariant is None else batch_invariant
        # transformers passes neither the streamer nor the tokenizer on to a custom loop.
        loop = Loop(network, fingerprint, invariant, arguments.pop("streamer", None))
        return stock_generate(**_with_stop_strings(model, arguments) | {"custom_generate": loop})
    except CannotDecode as refusal:
        if batch_invariant or (loop and loop.has_begun):
            raise
        reason = str(refusal)
    if any(getattr(each, "batch_invariant", False) for each in model.modules()):
        reason += ". Its attention is PyTorch's, so the logits may depend on the batch"
    kind = re.sub(r"\d+", "", reason)  # Another length is not another reason.
    if kind not in (warned := _WARNED.setdefault(model, set())):
        warnings.warn(f"nn.generate: transformers' own loop runs, since {reason}.", stacklevel=2)
        warned.add(kind)
    return stock_generate(*args, **kwargs)


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if "generate" in vars(model):
        raise CannotDecode("the model has a generate of its own")
    bound = inspect.signature(model.generate).bind(*args, **kwargs)
    return dict(zip(bound.arguments, args, strict=False)) | kwargs


def _setting(model: Any, arguments: dict[str, Any], name: str) -> Any:
    """A generation setting, looked up in transformers' order of precedence."""
    if name in arguments:
        return arguments[name]
    configs = (arguments.get("generation_config"), model.generation_config)
    values = (getattr(config, name, None) for config in configs)
    return next((each for each in values if each is not None), None)


def _refuse_unserved(model: Any, arguments: dict[str, Any]) -> None:
    """Refuses the arguments that transformers uses up before it calls our loop."""
    if obstacle := _hardware_obstacle(model):
        raise CannotDecode(obstacle)
    unserved = [name for name in _UNSERVED_ARGUMENTS if arguments.get(name) is not None]
    unserved += [name for name in _UNSERVED_SETTINGS if _setting(model, arguments, name)]
    if unserved:
        raise CannotDecode(f"the argument {unserved[0]} is not served")
    if (cache := _setting(model, arguments, "cache_implementation")) not in _PLAIN_CACHES:
        raise CannotDecode(f"cache_implementation={cache!r} is not served")


def _hardware_obstacle(model: Any) -> str | None:
    weight = model.get_input_embeddings().weight
    route = route_for(weight.device, weight.dtype, False, False)
    if route.backend == Backend.HOPPER:
        return None
    return (
        "the step needs float16 or bfloat16 on a Hopper GPU, and the model is in "
        f"{weight.dtype} on {weight.device}" + (f" ({route.reason})" if route.reason else "")
    )


def _with_stop_strings(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Turns ``stop_strings`` into a stopping criterion, since a custom loop gets no tokenizer."""
    from transformers import StoppingCriteriaList, StopStringCriteria

    strings, tokenizer = _setting(model, arguments, "stop_strings"), arguments.get("tokenizer")
    if strings is None or tokenizer is None:
        return arguments
    criteria = StoppingCriteriaList(arguments.get("stopping_criteria") or ())
    if StopStringCriteria not in map(type, criteria):  # The caller's own takes precedence.
        criteria.insert(0, StopStringCriteria(tokenizer, strings))
    return arguments | {"stop_strings": None, "stopping_criteria": criteria}
