"""Operations on a `Model` that the public classes and the commands share.

Each takes `overrides`, the validated options that the user set. Heavy modules are imported on first
use, so that loading and describing a model stays fast.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from charrnn.backends import open_backend
from charrnn.backends.base import Backend
from charrnn.config.options import Overrides
from charrnn.config.schema import (
    AdaptationConfig,
    InputConfig,
    ReportConfig,
    RuntimeConfig,
    SamplingConfig,
)
from charrnn.data.sources import Source, expand_inputs
from charrnn.model.inputs import get_input_layout, make_example_reader
from charrnn.model.model import Model

if TYPE_CHECKING:
    from charrnn.data.example_reader import ExampleReader
    from charrnn.decoding.sampler import Sampler
    from charrnn.scoring.aggregation import Summary
    from charrnn.scoring.evaluation import Evaluation
    from charrnn.scoring.scorer import StreamContext
    from charrnn.scoring.tables import TableScorer


def open_inference_backend(overrides: Overrides) -> Backend:
    """Open the back end that the options `device`, `threads` and `precision` select."""
    runtime = RuntimeConfig.from_overrides(overrides)
    return open_backend(runtime.device, runtime.threads).for_inference(overrides.get("precision"))


def select_label(model: Model, label: str | None) -> Model:
    """Return `model` conditioned on `label`. Raise a SettingError if it is missing or invalid."""
    return model.metadata.spec.select_label(model, label)


@contextmanager
def open_predictor(model: Model, overrides: Overrides) -> Iterator[Any]:
    """Yield the task's predictor. On exit, warn of texts with mostly unknown characters."""
    with open_inference_backend(overrides) as backend:
        predictor = model.metadata.spec.build_predictor(model, backend, overrides)
        try:
            yield predictor
        finally:  # an endless pipe ends only by a signal
            predictor.warn_about_unknown_texts()


@contextmanager
def open_sampler(model: Model, overrides: Overrides) -> Iterator[Sampler]:
    """Yield a language model's sampler. Without the option `label`, it samples labels too."""
    from charrnn.decoding.exclusion import extract_table_texts
    from charrnn.decoding.sampler import Sampler

    metadata = model.metadata
    if label := overrides.get("label"):
        model = select_label(model, label)
    sampling = SamplingConfig.from_overrides(overrides)
    layout = get_input_layout(metadata, overrides)
    sampling = replace(
        sampling, exclude=extract_table_texts(sampling.exclude, layout, metadata.text_format)
    )
    with open_inference_backend(overrides) as backend:
        yield Sampler(model, sampling, InputConfig.from_overrides(overrides), backend)


@contextmanager
def open_evaluation(
    model: Model,
    overrides: Overrides,
    alternative_count: int = 0,
    context: StreamContext | None = None,
) -> Iterator[Evaluation]:
    """Yield a language model's evaluation of texts that follow the recurrent state `context`.

    It records the `alternative_count` most probable symbols at each position.
    """
    from charrnn.scoring.evaluation import Evaluation

    with open_inference_backend(overrides) as backend:
        yield Evaluation(
            select_label(model, overrides.get("label")),
            InputConfig.from_overrides(overrides),
            backend,
            alternative_count,
            AdaptationConfig.from_overrides(overrides).adapt,
            context,
        )


@contextmanager
def open_table_scorer(
    model: Model, overrides: Overrides
) -> Iterator[tuple[TableScorer, ExampleReader]]:
    """Yield a language model's scorer of rows, and a reader of the rows' texts and labels."""
    from charrnn.scoring.evaluation import Evaluation
    from charrnn.scoring.tables import TableScorer

    input_config = InputConfig.from_overrides(overrides)
    adapts = AdaptationConfig.from_overrides(overrides).adapt

    def make_evaluation(label: str) -> Evaluation:
        conditioned_model = select_label(model, label or overrides.get("label"))
        return Evaluation(conditioned_model, input_config, backend, adapt=adapts)

    with open_inference_backend(overrides) as backend:
        reader = make_example_reader(model.metadata, overrides)
        yield TableScorer(make_evaluation, adapts), reader


def score_table(model: Model, sources: Sequence[Source], overrides: Overrides) -> Summary:
    """Score the rows of `sources` as training read them, each under its label if it has one."""
    with open_table_scorer(model, overrides) as (scorer, reader):
        return scorer.summarize(reader, sources)


def compute_metrics(
    model: Model, sources: Sequence[Source], overrides: Overrides
) -> dict[str, Any]:
    """Return a supervised model's metrics on the examples in `sources`."""
    with open_predictor(model, overrides) as predictor:
        reader = make_example_reader(model.metadata, overrides)
        return model.metadata.spec.compute_metrics(predictor, reader, sources)


def render_report(
    model: Model, inputs: Sequence[Source], overrides: Overrides, model_path: str = ""
) -> str:
    """Return the HTML report of `model` on `inputs`. The page names the model by `model_path`."""
    from charrnn.report.page import render_page
    from charrnn.report.report_data import NamedModel, build_report_data

    models = [NamedModel(model_path, model)]
    for path in ReportConfig.from_overrides(overrides).compare:
        models.append(NamedModel(path, Model.load(path)))
    sources = expand_inputs(inputs, InputConfig.from_overrides(overrides))
    if overrides.get("device") == "cuda":  # a report reads every step's activations on the host
        overrides = {**overrides, "device": "cpu"}
    with open_inference_backend(overrides) as backend:
        return render_page(build_report_data(models, sources, overrides, backend))
