"""Fit the planner's coefficients to training runs on several texts, and print the result.

Each coefficient in turn is decreased and increased, with the others fixed, and every case is
trained. Its new value is the minimum of a parabola through the three mean losses. Time budgets are
converted to step counts for the reference machine, so the result does not depend on this machine's
speed. The losses come from a validation split of each text: do not include test data in the texts.
"""

import argparse
import dataclasses
import multiprocessing
from typing import Any, NamedTuple

import numpy as np

import charrnn
from charrnn import resources
from charrnn.config.schema import Architecture, InputConfig, TextFormat, TrainingConfig
from charrnn.data.dataset import load_dataset
from charrnn.model.metadata import ModelMetadata
from charrnn.tasks.generate.task import GenerateTask
from charrnn.training.cost_model import REFERENCE_SPEED
from charrnn.training.planner import DEFAULT_COEFFICIENTS, Coefficients, Planner

FITTED_FIELD_COUNT = 9  # the leading fields of Coefficients; the others are set manually
STEP_FACTOR = 1.8  # by which a coefficient is decreased and increased
MIN_RELATIVE_GAIN = 0.002  # a smaller improvement in loss is treated as noise


class Trial(NamedTuple):
    """A training run. It is hashable, so that identical runs are trained only once."""

    path: str
    settings: tuple[tuple[str, Any], ...]


def plan_trial(case: str, coefficients: Coefficients) -> Trial:
    """Return the run that `coefficients` plan for `case`, which is TEXT:SECONDS[:RECORDS]."""
    path, seconds, *records = case.split(":")
    overrides = {"records": records[0] if records else "none", "val_frac": 0.1}
    dataset = load_dataset(
        [path],
        [],
        TextFormat.from_overrides(overrides),
        InputConfig(),
        TrainingConfig.from_overrides(overrides),
    )
    metadata = ModelMetadata(
        Architecture(), dataset.text_format, dataset.build_vocabulary(1), TrainingConfig(), 0, ""
    )
    task = GenerateTask(dataset, metadata)
    plan = Planner(overrides, task, REFERENCE_SPEED, coefficients).make_plan(float(seconds))
    settings = overrides | plan.architecture.to_dict() | plan.training_config.to_dict()
    settings["steps"] = plan.steps
    return Trial(path, tuple(settings.items()))


def compute_validation_loss(trial: Trial) -> float:
    return charrnn.train(trial.path, **dict(trial.settings), threads=1).info()["val_loss"]


def format_changes(log_ratios: np.ndarray) -> str:
    return " ".join(f"{log_ratio:+.1%}" for log_ratio in log_ratios)


def main() -> None:
    names = [field.name for field in dataclasses.fields(Coefficients)][:FITTED_FIELD_COUNT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="TEXT:SECONDS[:RECORDS]")
    parser.add_argument("--only", nargs="+", default=names, choices=names)
    options = parser.parse_args()

    loss_by_trial: dict[Trial, float] = {}
    fitted_values = {}
    with multiprocessing.Pool(resources.count_usable_cores()) as pool:
        for name in options.only:
            current_value = getattr(DEFAULT_COEFFICIENTS, name)
            candidates = [
                dataclasses.replace(
                    DEFAULT_COEFFICIENTS, **{name: current_value * STEP_FACTOR**exponent}
                )
                for exponent in (-1, 0, 1)
            ]
            trials = [
                [plan_trial(case, candidate) for case in options.cases] for candidate in candidates
            ]
            new_trials = list(
                dict.fromkeys(
                    trial for row in trials for trial in row if trial not in loss_by_trial
                )
            )
            new_losses = pool.map(compute_validation_loss, new_trials, chunksize=1)
            loss_by_trial |= zip(new_trials, new_losses, strict=True)

            losses = np.array([[loss_by_trial[trial] for trial in row] for row in trials])
            log_ratios = np.log(losses / losses[1])
            exponents = np.linspace(-1, 1, 21)
            curve = np.polyval(np.polyfit([-1, 0, 1], log_ratios.mean(axis=1), 2), exponents)
            best_exponent = exponents[curve.argmin()] if curve.min() < -MIN_RELATIVE_GAIN else 0
            fitted_values[name] = current_value * STEP_FACTOR**best_exponent
            print(
                f"{name} {current_value:g}: lower {format_changes(log_ratios[0])}; "
                f"higher {format_changes(log_ratios[2])}; fitted {fitted_values[name]:.3g}",
                flush=True,
            )
    print("Losses before the fit:", losses[1].round(4))
    rounded_values = {name: float(f"{value:.2g}") for name, value in fitted_values.items()}
    print(dataclasses.replace(DEFAULT_COEFFICIENTS, **rounded_values))


if __name__ == "__main__":
    main()
