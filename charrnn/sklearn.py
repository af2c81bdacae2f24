"""scikit-learn estimators. Importing this module needs the extra `sklearn`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from charrnn import api
from charrnn.api.inputs import CHUNK_SIZE
from charrnn.data.tables import frames
from charrnn.errors import InputError, SettingError
from charrnn.tasks.registry import find_tasks

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_consistent_length, check_random_state
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "charrnn.sklearn needs the sklearn extra: pip install scikit-learn, "
        "or in a checkout pip install '.[sklearn]'"
    ) from error

__all__ = ["CharRNNClassifier", "CharRNNRegressor"]

_OPTION_NAMES = "cell", "layers", "hidden", "epochs", "time", "threads", "device"


class _CharRNNEstimator(BaseEstimator):  # type: ignore[misc]
    """The parameters and the input validation that both estimators share."""

    model_: Any

    def __init__(
        self,
        *,
        cell: str | None = None,
        layers: int | None = None,
        hidden: int | None = None,
        epochs: float | None = None,
        time: str | float | None = None,
        threads: int | None = None,
        device: str | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.cell = cell
        self.layers = layers
        self.hidden = hidden
        self.epochs = epochs
        self.time = time
        self.threads = threads
        self.device = device
        self.options = options
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False  # as for text vectorizers: numeric arrays are rejected
        tags.non_deterministic = self.time is not None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _validate_texts(self, X: Any, is_fitting: bool = False) -> list[str]:
        """Return one text for each row of `X`. Record its columns in `fit`, or check them."""
        if isinstance(X, str | bytes | Mapping) or not hasattr(X, "__iter__"):
            raise InputError(f"X must be a sequence of strings or a DataFrame, not {X!r:.60}")
        cells = np.asarray(X if hasattr(X, "shape") else list(X), dtype=object)
        cells = cells[:, None] if cells.ndim == 1 else cells
        if cells.ndim != 2:
            raise InputError(f"X must have 1 or 2 dimensions, got {cells.ndim}")
        table = X if hasattr(X, "columns") else cells
        validate_data(self, table, reset=is_fitting, skip_check_array=True)
        return [frames.convert_text(row, cells.shape[1]) for row in cells]

    def _validate_targets(self, y: Any, texts: list[str], is_numeric: bool) -> Any:
        """Return `y` as a finite vector with one element for each of `texts`."""
        feature_names = getattr(self, "feature_names_in_", None)
        targets = validate_data(self, y=y, y_numeric=is_numeric)  # this deletes the feature names
        if feature_names is not None:
            self.feature_names_in_ = feature_names
        check_consistent_length(texts, targets)
        return targets

    def _train_model(
        self, task_name: str, texts: list[str], targets: list[Any], **parameters: Any
    ) -> None:
        parameters |= {name: getattr(self, name) for name in _OPTION_NAMES}
        if isinstance(self.random_state, numbers.Integral):
            parameters["seed"] = self.random_state
        elif self.random_state is not None:
            parameters["seed"] = check_random_state(self.random_state).randint(2**31 - 1)
        parameters = {name: value for name, value in parameters.items() if value is not None}
        parameters |= {"task": task_name, "pairs": list(zip(texts, targets, strict=True))}
        options = dict(self.options or {})
        # These would bypass the label encoding, or change the type of the model.
        reserved_names = {"class_weight", "target_separator", "init_from", "resume", "val"}
        if conflicts := sorted(options.keys() & (parameters.keys() | reserved_names)):
            raise SettingError(
                f"options must not contain {conflicts[0]!r}, which the estimator controls"
            )
        self.model_ = api.train(**parameters, **options)

    def _get_runtime_options(self) -> dict[str, Any]:
        return {"threads": self.threads, "device": self.device}


class CharRNNClassifier(ClassifierMixin, _CharRNNEstimator):  # type: ignore[misc]
    """Predicts one label for each text. `X` is a sequence of strings or a DataFrame of them.

    Args:
        cell, layers, hidden, epochs, time, threads, device: The options of `charrnn.train`. None
            selects the default.
        options: Any other options of `charrnn.train`, by name.
        class_weight: "balanced", or a dict from label to weight. It multiplies the probabilities.
        random_state: The seed, or a RandomState to draw it from. None is the seed 0.

    Attributes:
        classes_: The sorted labels, in the order of the columns of `predict_proba`.
        model_: The `charrnn.Classifier`, whose labels are indices into `classes_`.
    """

    def __init__(
        self,
        *,
        cell: str | None = None,
        layers: int | None = None,
        hidden: int | None = None,
        epochs: float | None = None,
        time: str | float | None = None,
        threads: int | None = None,
        device: str | None = None,
        options: Mapping[str, Any] | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__(
            cell=cell,
            layers=layers,
            hidden=hidden,
            epochs=epochs,
            time=time,
            threads=threads,
            device=device,
            options=options,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the texts `X` and their labels `y`. Rows with a blank text are skipped."""
        texts = self._validate_texts(X, is_fitting=True)
        labels = self._validate_targets(y, texts, is_numeric=False)
        check_classification_targets(labels)
        classes, label_ids = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise InputError(f"y has only one class, {classes[0]!r}; a classifier needs at least 2")
        weights = compute_class_weight(self.class_weight, classes=classes, y=labels)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise SettingError(
                f"class_weight must be finite, non-negative and not all 0, got {weights!r:.60}"
            )
        self._train_model(
            find_tasks(lambda spec: spec.has_label_targets)[0],
            texts,
            label_ids.tolist(),
            keep_unique_labels=True,  # the model stores only their indices
        )
        self.classes_ = classes
        self.class_weight_ = weights
        self.class_prior_ = np.bincount(label_ids) / len(label_ids)
        return self

    def predict_proba(self, X: Any) -> Any:
        """Return the probabilities (rows, classes). A blank text gets the class prior."""
        check_is_fitted(self)
        return self._compute_probabilities(self._validate_texts(X))

    def predict(self, X: Any) -> Any:
        """Return the most probable label of each row of `X`, in the type of `classes_`."""
        check_is_fitted(self)
        texts = self._validate_texts(X)
        label_ids = np.zeros(len(texts), np.intp)
        for start in range(0, len(texts), CHUNK_SIZE):
            rows = slice(start, start + CHUNK_SIZE)
            label_ids[rows] = self._compute_probabilities(texts[rows]).argmax(axis=1)
        return self.classes_[label_ids]

    def _compute_probabilities(self, texts: list[str]) -> Any:
        probabilities = np.zeros((len(texts), len(self.classes_)))
        label_ids = list(map(int, self.model_.metadata.labels.names))
        probabilities[:, label_ids] = self.model_.predict_proba(
            texts, **self._get_runtime_options()
        )
        probabilities[np.isnan(probabilities).any(axis=1)] = self.class_prior_
        # The floor keeps the sum positive where every class with a weight has underflowed.
        probabilities = np.maximum(probabilities, 1e-300) * self.class_weight_
        return probabilities / probabilities.sum(axis=1, keepdims=True)


class CharRNNRegressor(RegressorMixin, _CharRNNEstimator):  # type: ignore[misc]
    """Predicts a number for each text. `X` and the parameters are as for `CharRNNClassifier`.

    Attributes:
        model_: The `charrnn.Regressor`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Train on the texts `X` and their numbers `y`. Rows with a blank text are skipped."""
        texts = self._validate_texts(X, is_fitting=True)
        targets = self._validate_targets(y, texts, is_numeric=True).astype(float)
        self._train_model(
            find_tasks(lambda spec: spec.has_numeric_targets)[0], texts, targets.tolist()
        )
        return self

    def predict(self, X: Any) -> Any:
        """Return the number for each row of `X`. A blank text gets the training targets' mean."""
        check_is_fitted(self)
        values = np.array(
            self.model_.predict(self._validate_texts(X), **self._get_runtime_options())
        )
        return np.where(np.isnan(values), self.model_.metadata.target_scale.mean, values)
