"""What bench/model.py measures. A case warms up, which compiles, and is timed afterwards."""

import copy
import functools
import gc
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor

from torch_ops import nn
from torch_ops.packing._scheme import Format

Model = Any  # transformers' classes add their methods dynamically.
Models = dict[str, Model]
ByVariant = dict[str, float]

LLAMA_3_1_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {"model_type": "llama", **LLAMA_3_1_8B},
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "max_position_embeddings": 40960,
    },
    # transformers' defaults are gpt-oss-120b's.
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
# "int4" leaves the head in bfloat16, and "int4+lossless" then packs that too.
# "mxfp4-experts" leaves attention in bfloat16 as well, as gpt-oss is published.
FORMATS = ["bf16", "lossless", "int4", "int4+lossless", "fp8", "int8", "mxfp4", "mxfp4-experts"]
# About 5 ms: longer than the host takes to enqueue a compiled step.
HEAD_START_CYCLES = 10_000_000


class Row(NamedTuple):
    case: str
    unit: str
    stock: float
    ours: float

    def rounded(self) -> dict[str, object]:
        return self._replace(stock=round(self.stock, 3), ours=round(self.ours, 3))._asdict()


def load_model(
    checkpoint: str | None, layers: int | None, architecture: str = "Llama-3.1-8B"
) -> Model:
    gc.collect()  # An earlier model.
    torch.manual_seed(0)
    factory: Any = transformers.AutoModelForCausalLM
    changes: dict[str, Any] = {"num_hidden_layers": layers} if layers else {}
    if checkpoint:
        stock = factory.from_pretrained(checkpoint, dtype=torch.bfloat16, **changes).cuda()
    else:
        config = transformers.AutoConfig.for_model(**ARCHITECTURES[architecture] | changes)
        with torch.device("cuda"):
            stock = factory.from_config(config, dtype=torch.bfloat16)
    stock.eval().generation_config.eos_token_id = None  # Every run writes all its tokens.
    return stock


def load_models(checkpoint: str | None, layers: int | None) -> Models:
    """The stock model and an accelerated one over the same parameters."""
    stock = load_model(checkpoint, layers)
    ours = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    nn.accelerate(ours)
    return {"stock": stock, "ours": ours}


def in_format(model: Model, format: str) -> None:
    """Accelerates it, or packs it in each of the formats that ``+`` joins."""
    if format == "bf16":
        nn.accelerate(model)
    elif format == "mxfp4-experts":
        nn.pack(model, "mxfp4", skip="self_attn", progress=False)
    else:
        for each in format.split("+"):
            nn.pack(model, cast(Format, each), progress=False)


def our_generate(model: Model, tokens: Tensor, new: int, **options: object) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "nn.generate")  # Never time transformers' loop as ours.
        settings: dict[str, Any] = {"max_new_tokens": new, "do_sample": False, **options}
        nn.generate(model, tokens, attention_mask=torch.ones_like(tokens), **settings)


def random_tokens(models: Models, batch: int, length: int) -> Tensor:
    return torch.randint(models["stock"].config.vocab_size, (batch, length), device="cuda")


def alternating(measures: Mapping[str, Callable[[], float]], rounds: int) -> ByVariant:
    samples: dict[str, list[float]] = {name: [] for name in measures}
    for turn in range(rounds):
        for name in reversed([*measures]) if turn % 2 else measures:
            samples[name].append(measures[name]())
    return {name: statistics.median(each) for name, each in samples.items()}


def wall_seconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_mb(run: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() / 1e6


class Case:
    """One piece of work, for each variant in each mode."""

    name: str

    def __init__(self, models: Models, modes: list[str]) -> None:
        self.models, self.modes = models, modes

    def run(self, variant: str, mode: str) -> None:
        raise NotImplementedError

    def speeds(self, mode: str, rounds: int) -> list[Row]:
        raise NotImplementedError

    def warm_up(self) -> None:
        for mode in self.modes:
            for variant in self.models:
                for _ in range(2 if mode == "compiled" else 1):
                    self.run(variant, mode)
        torch.cuda.synchronize()

    def measure(self, rounds: int) -> list[Row]:
        rows = []
        for mode in self.modes:
            rows += self.speeds(mode, rounds)
            peaks = self.race(peak_mb, mode, rounds=1)
            rows.append(Row(f"{self.name}, {mode}", "peak MB", **peaks))
        return rows

    def race(
        self, measure: Callable[[Callable[[], object]], float], mode: str, rounds: int
    ) -> ByVariant:
        def of(variant: str) -> Callable[[], float]:
            return lambda: measure(lambda: self.run(variant, mode))

        return alternating({variant: of(variant) for variant in self.models}, rounds)


class Generate(Case):
    """Greedy `generate`. With a static cache, transformers compiles the decode step itself.

    `nn.generate` runs beside it in each mode, and is compared with the stock model in that mode.
    """

    def __init__(self, models: Models, modes: list[str], batch: int, prompt: int, new: int) -> None:
        super().__init__(models, modes)
        self.name = f"generate, batch {batch}"
        self.tokens, self.new = random_tokens(models, batch, prompt), new
        self.cache = transformers.StaticCache(models["stock"].config, max_cache_len=prompt + new)

    def run(self, variant: str, mode: str) -> None:
        self.cache.reset()
        self.models[variant].generate(
            self.tokens,
            attention_mask=torch.ones_like(self.tokens),
            past_key_values=self.cache if mode == "compiled" else None,
            max_new_tokens=self.new,
            do_sample=False,
        )

    def warm_up(self) -> None:
        our_generate(self.models["ours"], self.tokens, self.new)
        super().warm_up()

    def speeds(self, mode: str, rounds: int) -> list[Row]:
        runs = {variant: functools.partial(self.run, variant, mode) for variant in self.models}
        runs["decoder"] = functools.partial(
            our_generate, self.models["ours"], self.tokens, self.new
        )
        timers = {name: functools.partial(wall_seconds, run) for name, run in runs.items()}
        seconds = alternating(timers, rounds)
        rates = {variant: len(self.tokens) * self.new / each for variant, each in seconds.items()}
        rows = [
            Row(f"{self.name}, {mode}", "tokens/s", rates["stock"], rates["ours"]),
            Row(f"nn.{self.name}, {mode}", "tokens/s", rates["stock"], rates["decoder"]),
        ]
        if mode == "compiled":
            steps = {variant: self.step_timer(variant) for variant in self.models}
            rows.append(Row(f"{self.name}, {mode}", "GPU ms a step", **alternating(steps, 2)))
        return rows

    def step_timer(self, variant: str) -> Callable[[], float]:
        """Times the very steps that generate compiled, with the host's share hidden."""
        model = self.models[variant]
        step = model.get_compiled_call(None)
        spans: list[list[torch.cuda.Event]] = []

        def timed_step(*args: object, **kwargs: object) -> object:
            spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            torch.cuda._sleep(HEAD_START_CYCLES)
            spans[-1][0].record()
            result = step(*args, **kwargs)
            spans[-1][1].record()
            return result

        def measure() -> float:
            spans.clear()
            model.get_compiled_call = lambda _: timed_step
            self.run(variant, "compiled")
            del model.get_compiled_call
            torch.cuda.synchronize()
            return float(statistics.median(start.elapsed_time(end) for start, end in spans))

        return measure


class Prefill(Case):
    """One long prompt, up to the first token's logits, filling a cache."""

    def __init__(self, models: Models, modes: list[str], length: int) -> None:
        super().__init__(models, modes)
        self.name = f"prefill of {length}"
        self.tokens = random_tokens(models, 1, length)
        self.cache = transformers.StaticCache(models["stock"].config, max_cache_len=length)
        self.compiled = {name: torch.compile(each, fullgraph=True) for name, each in models.items()}
        with torch.no_grad():  # The cache allocates at its first use.
            models["stock"](self.tokens[:, :1], past_key_values=self.cache)

    @torch.no_grad()
    def run(self, variant: str, mode: str) -> None:
        self.cache.reset()
        model = (self.compiled if mode == "compiled" else self.models)[variant]
        model(self.tokens, past_key_values=self.cache, logits_to_keep=1)

    def speeds(self, mode: str, rounds: int) -> list[Row]:
        # At the power limit the clock swings, so this takes many rounds.
        seconds = self.race(wall_seconds, mode, 8 * rounds)
        return [Row(f"{self.name}, {mode}", "ms", **{k: 1e3 * v for k, v in seconds.items()})]


@torch.no_grad()
def logit_errors(models: Models) -> list[Row]:
    """Each variant's relative distance from an fp32 run. It leaves the models in fp32."""
    batches = [random_tokens(models, *shape) for shape in ((16, 1), (1, 512))]
    logits = [{name: model(ids).logits for name, model in models.items()} for ids in batches]
    exact_model = models["stock"].float()
    rows = []
    for ids, results in zip(batches, logits, strict=True):
        exact = exact_model(ids).logits
        errors = {
            name: float(100 * (y - exact).norm() / exact.norm()) for name, y in results.items()
        }
        rows.append(Row(f"logits of {len(ids)} x {ids.shape[1]} tokens", "% from fp32", **errors))
    return rows
