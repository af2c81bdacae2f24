"""The Python API. Each option is a keyword with its flag's name, spelled with underscores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, get_args, overload

from charrnn import distributed
from charrnn.api.base import BaseModel
from charrnn.api.inputs import PathLike, collect_sources
from charrnn.api.language import LanguageModel
from charrnn.api.state import END, UNKNOWN, State
from charrnn.api.supervised import Classifier, Regressor, SupervisedModel, Tagger, Translator
from charrnn.api.words import WordTagger
from charrnn.config import schema
from charrnn.config.keywords import parse_keywords
from charrnn.config.options import InMemory
from charrnn.data.tables import frames
from charrnn.errors import InputError, SettingError
from charrnn.model.model import Model

__all__ = [
    "END",
    "UNKNOWN",
    "Classifier",
    "InMemory",
    "LanguageModel",
    "Regressor",
    "State",
    "Tagger",
    "Translator",
    "WordTagger",
    "load",
    "train",
]
AnyModel = LanguageModel | Classifier | Regressor | Tagger | WordTagger | Translator
# By `TaskSpec.api_class_name`.
_MODEL_CLASSES: dict[str, Any] = {
    model_class.__name__: model_class for model_class in (*get_args(AnyModel), SupervisedModel)
}


@overload
def train(*paths: PathLike, task: Literal["generate"], **settings: Any) -> LanguageModel: ...
@overload
def train(*paths: PathLike, task: Literal["classify"], **settings: Any) -> Classifier: ...
@overload
def train(*paths: PathLike, task: Literal["regress"], **settings: Any) -> Regressor: ...
@overload
def train(*paths: PathLike, task: Literal["tag"], **settings: Any) -> Tagger: ...
@overload
def train(*paths: PathLike, task: Literal["translate"], **settings: Any) -> Translator: ...
@overload
def train(*paths: PathLike, restore: str, **settings: Any) -> Tagger: ...
@overload
def train[T: AnyModel](*paths: PathLike, init_from: T, **settings: Any) -> T: ...
@overload
def train(
    *paths: PathLike,
    text: str | bytes | Iterable[str | bytes] | None = None,
    pairs: Iterable[Any] | None = None,
    val: PathLike | InMemory | Iterable[Any] | None = None,
    time: str | float | None = None,
    progress: Callable[[dict[str, Any]], object] | None = None,
    task: None = None,
    restore: None = None,
    init_from: None = None,
    resume: None = None,
    config: None = None,
    **settings: Any,
) -> LanguageModel: ...
# The task comes from a file, or is known only at run time.
@overload
def train(*paths: PathLike, **settings: Any) -> AnyModel: ...
def train(
    *paths: PathLike,
    text: str | bytes | Iterable[str | bytes] | None = None,
    pairs: Iterable[Any] | None = None,
    val: PathLike | InMemory | Iterable[Any] | None = None,
    init_from: PathLike | BaseModel | None = None,
    time: str | float | None = None,
    progress: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> AnyModel:
    """Train a model and return it. Nothing is written unless `output`, `resume` or `log` is set.

    Args:
        paths: Files and directories to train on.
        text: Training text in memory. Each item of an iterable counts as one file.
        pairs: (text, target) pairs, or (text, label) for a language model. A DataFrame or a list
            of dicts is read as a table, with the options `column` and `target_column`.
        val: The validation set: a path, or a list of texts or pairs.
        init_from: The model to fine-tune, or its path.
        time: The time budget, in seconds or as a string such as "1m".
        progress: Called with each log entry, as a dict. It may raise to stop the run.
        settings: Any other option of `charrnn train`.
    """
    from charrnn.training.job import open_job

    base_model = InMemory(init_from._model) if isinstance(init_from, BaseModel) else init_from
    keywords = {
        **settings,
        "time": time,
        "val": _convert_validation_set(val),
        "init_from": base_model,
    }
    overrides = parse_keywords(keywords, schema.TRAIN_SECTIONS, "text", "pairs", "progress")
    if not (progress is None or callable(progress)):
        raise SettingError(f"progress= must be a callable, such as print, not {progress!r:.60}")
    communicator = distributed.get_communicator()
    with communicator.propagate_errors():
        sources = collect_sources(paths, text)
        if pairs is not None:
            sources.append(frames.convert_pairs(pairs))
        if not sources and "resume" not in overrides:
            raise SettingError("no training data: pass a path, text= or pairs=")
        with open_job(sources, overrides, communicator) as job:
            for entry in job.run_steps():
                if entry and progress and communicator.is_root:
                    trainer_state = job.run.trainer_state
                    timing = {
                        "steps": trainer_state.total_steps,
                        "seconds": trainer_state.training_seconds,
                    }
                    progress({**vars(entry), **timing})
            return _wrap_model(job.get_final_model())


def load(path: PathLike) -> AnyModel:
    """Load the model file at `path`. The class of the result depends on the model's task."""
    return _wrap_model(Model.load(Path(path)))


def _convert_validation_set(val: Any) -> Any:
    """Return `val` as a path or an `InMemory`, converting a collection of texts or pairs."""
    if isinstance(val, str) and val != "-" and not os.path.exists(val):
        raise InputError(
            f"{val!r:.200}: no such file or directory; pass a text in memory as val=[text]"
        )
    content = val.content if isinstance(val, InMemory) else val
    if isinstance(content, str | bytes) or not isinstance(content, Iterable):
        return val
    if frames.is_frame(content):
        return InMemory(frames.convert_pairs(content))
    items = list(content)
    are_texts = all(isinstance(item, str | bytes) for item in items)
    return InMemory(items if are_texts else frames.convert_pairs(items))


def _wrap_model(model: Model) -> AnyModel:
    return _MODEL_CLASSES[model.metadata.spec.api_class_name](model)
