"""Fits the cost model's constants to the timings of bench.sweep_plans. Needs no GPU.

python -m bench.fit_cost_model build/sweep.json --write
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, minimize

from torch_ops import _C
from torch_ops.tuning._weight_format import WeightFormat

Vector = NDArray[np.float64]

HEADERS = Path(__file__).resolve().parent.parent / "include/torch_ops/core/gemm/sm90"
PRICE = re.compile(r"(  (?:double |\.)(\w+) =\s+)([^;,]+)")
# Where each set of prices is defined.
DEFINITIONS = {
    "dense": ("cost_model.h", "struct CostModel"),
    "decoded": ("packed_costs.h", "kDecodedCosts"),
    "float8": ("packed_costs.h", "kFloat8Costs"),
}


class Prices:
    """One set, in its header. Those that it lists as other than 0 are fitted."""

    def __init__(self, operands: str) -> None:
        file, name = DEFINITIONS[operands]
        self.header = HEADERS / file
        text = self.header.read_text()
        self.definition = text[text.index(name) :].partition("};")[0]
        self.listed = {name: float(value) for _, name, value in PRICE.findall(self.definition)}
        self.fitted = {name: value for name, value in self.listed.items() if value > 0}

    def write(self, values: dict[str, float]) -> None:
        rewritten = PRICE.sub(lambda m: f"{m[1]}{values.get(m[2], 0):.3g}", self.definition)
        self.header.write_text(self.header.read_text().replace(self.definition, rewritten))


def operands_of(race: dict[str, Any]) -> str:
    if race.get("dtype") == "float32":
        return "float32"  # Its kernel has a model of its own.
    if race.get("quantize_x"):
        return "float8"
    return "decoded" if race.get("format") else "dense"


def workload_of(race: dict[str, Any]) -> _C.Workload:
    format = WeightFormat(*race["format"]).native() if race.get("format") else None
    flags = ("is_transposed", "activates", "adds_residual", "batch_invariant")
    return _C.Workload(
        *(race["m"], race["n"], race["k"], format),
        *(race.get("quantize_x", False), race.get("gated", False), race.get("siblings", ())),
        *(race.get(flag, False) for flag in flags),
    )


class Races:
    """The timings of our plans, one race for each workload. Times are kept as logarithms."""

    def __init__(self, gpu: dict[str, Any], races: list[dict[str, Any]], names: list[str]) -> None:
        self.names, self.defaults = names, Prices("dense").listed
        rows = [
            (index, (workload_of(race), plan), us)
            for index, race in enumerate(races)
            for plan, us in race["us"].items()
            if plan.startswith("sm90")
        ]
        self.model = _C.CostModelFit(
            gpu["resident_clusters"], gpu["rates"], [trial for _, trial, _ in rows]
        )
        self.race = np.array([index for index, _, _ in rows])
        self.starts = np.flatnonzero(np.diff(self.race, prepend=-1))
        self.measured = np.log([us for _, _, us in rows])
        self.regret = self.behind_the_best(self.measured)

    def estimated(self, log_constants: Vector) -> Vector:
        prices = self.defaults | self.named(log_constants)
        return np.log(self.model.estimates_us(list(prices.values())))

    def named(self, log_constants: Vector) -> dict[str, float]:
        return dict(zip(self.names, np.exp(log_constants).tolist(), strict=True))

    def behind_the_best(self, times: Vector) -> Vector:
        lags: Vector = times - np.minimum.reduceat(times, self.starts)[self.race]
        return lags

    def race_means(self, values: Vector, weights: Vector) -> Vector:
        return np.add.reduceat(values * weights, self.starts) / np.add.reduceat(
            weights, self.starts
        )

    def errors(self, log_constants: Vector) -> Vector:
        """Mostly within a race and among its contenders, since only the ranking is used."""
        errors = self.estimated(log_constants) - self.measured
        weights = 0.2 + np.exp(-self.regret / 0.1)
        weighted: Vector = weights * (errors - 0.7 * self.race_means(errors, weights)[self.race])
        return weighted

    def regrets(self, log_constants: Vector, temperature: float) -> Vector:
        """For each race, how much slower than the best the model's favourites are."""
        lags = self.behind_the_best(self.estimated(log_constants))
        return self.race_means(self.regret, np.exp(-lags / temperature))


def fit(races: Races, start: Vector) -> Vector:
    """First to the times, then to the choices. Neither step strays far from where it started."""
    timed = least_squares(
        lambda trial: np.append(races.errors(trial), 0.05 * (trial - start)),
        start,
        loss="soft_l1",
        f_scale=0.03,
        max_nfev=60,
    ).x

    def loss(trial: Vector) -> float:
        misfit = np.abs(races.errors(trial)).mean() + 2e-4 * np.square(trial - timed).sum()
        return float(100 * (races.regrets(trial, temperature=0.01).mean() + 0.5 * misfit))

    fitted: Vector = minimize(
        loss, timed, method="L-BFGS-B", options={"eps": 2e-3, "maxiter": 60}
    ).x
    return fitted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path, help="of one kind of GPU")
    parser.add_argument("--write", action="store_true", help="put the result into the header")
    arguments = parser.parse_args()
    sweeps = [json.loads(path.read_text()) for path in arguments.sweeps]
    for operands in DEFINITIONS:
        timings = [
            race
            for each in sweeps
            for race in each["races"]
            if operands_of(race) == operands and any(plan.startswith("sm90") for plan in race["us"])
        ]
        if not timings:
            continue
        prices = Prices(operands)
        races = Races(sweeps[0], timings, list(prices.fitted))
        start = np.log(list(prices.fitted.values()))
        fitted = fit(races, start)
        for label, constants in [("before", start), ("after", fitted)]:
            regrets = np.expm1(races.regrets(constants, temperature=1e-6))
            error = np.median(np.abs(races.estimated(constants) - races.measured))
            print(
                f"{operands}, {label}: the choice is {regrets.mean():.1%} behind the best plan on "
                f"average and {regrets.max():.1%} at worst; the median error is {error:.1%}"
            )
        if arguments.write:
            prices.write(races.named(fitted))


if __name__ == "__main__":
    main()
