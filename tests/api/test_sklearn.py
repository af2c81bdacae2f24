"""The scikit-learn estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from charrnn.sklearn import CharRNNClassifier, CharRNNRegressor
from tests.support.tasks import WORDS, make_surname_pairs

PARAMETERS = {"layers": 1, "hidden": 8, "threads": 1, "options": {"steps": 5, "val_frac": 0.2}}
FRAME = pd.DataFrame(make_surname_pairs(WORDS[:120]), columns=["name", "origin"])
FRAME.index += 1000


@pytest.mark.parametrize("estimator_class", [CharRNNClassifier, CharRNNRegressor])
@pytest.mark.parametrize(
    "check_name",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_mixin_order",
        "check_valid_tag_types",
        "check_estimators_unfitted",
    ],
)
def test_estimator_passes_checks_that_fit_no_numeric_features(estimator_class, check_name):
    getattr(estimator_checks, check_name)(estimator_class.__name__, estimator_class())


@pytest.mark.parametrize(
    "classes", [["a", "b", "c"], ["1", "1.0", "NaN"], [-5, 3, 70], [False, True]]
)
def test_labels_keep_their_type_and_order(classes):
    y = np.array(classes)[FRAME.origin.factorize()[0] % len(classes)]
    classifier = CharRNNClassifier(**PARAMETERS).fit(FRAME.name, y)
    predictions = classifier.predict(FRAME.name)
    assert classifier.classes_.tolist() == classes and predictions.dtype == y.dtype
    assert np.mean(predictions == y) > 0.9
    probabilities = pickle.loads(pickle.dumps(classifier)).predict_proba([*FRAME.name, None])
    assert_array_equal(classifier.classes_[probabilities[:-1].argmax(1)], predictions)
    assert_allclose(probabilities[-1], [np.mean(y == label) for label in classes])


def test_class_weight_and_random_state():
    def compute_probabilities(**parameters):
        classifier = CharRNNClassifier(**PARAMETERS, **parameters).fit(FRAME.name, FRAME.origin)
        return classifier.predict_proba(WORDS[-5:])

    probabilities = compute_probabilities(random_state=1)
    expected = probabilities * [1, 9, 1]
    expected /= expected.sum(axis=1, keepdims=True)
    assert_allclose(compute_probabilities(random_state=1, class_weight={"north": 9}), expected)
    assert not np.allclose(compute_probabilities(random_state=2), probabilities)


def test_regressor_reads_every_column_of_a_frame():
    frame = FRAME.assign(size=FRAME.origin.map({"north": "big", "south": "small"}))
    X, y = frame[["name", "size"]].assign(name=WORDS[:120]), 100.0 * (frame["size"] == "big")
    regressor = CharRNNRegressor(**PARAMETERS).fit(X, y)
    assert regressor.score(X, y) > 0.8
    assert regressor.feature_names_in_.tolist() == ["name", "size"]
    with pytest.raises(ValueError, match="feature names"):
        regressor.predict(X[["size", "name"]])
    with pytest.raises(NotFittedError):
        clone(regressor).predict(X)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ("ab", [0, 1], "sequence of strings"),
        ([1, 2], [0, 1], "must be a str"),
        (["a", "b"], [0, 1, 0], "inconsistent numbers"),
        (["a", "b"], [0.5, 1.7], "Unknown label type"),
        (["a", "b"], [1, 1], "one class"),
        (["a", "b"], None, "requires y"),
    ],
)
def test_invalid_input_is_a_value_error(X, y, message):
    with pytest.raises(ValueError, match=message):
        CharRNNClassifier().fit(X, y)


def test_model_selection_works_on_a_pandas_column():
    pipeline = make_pipeline(FunctionTransformer(), CharRNNClassifier(**PARAMETERS))
    grid = {"charrnnclassifier__class_weight": [None, "balanced"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(FRAME.name, FRAME.origin)
    assert search.best_score_ > 0.9


@pytest.mark.slow
def test_worker_processes_give_the_same_scores():
    arguments = CharRNNClassifier(**PARAMETERS), FRAME.name, FRAME.origin
    options = {"cv": 2, "scoring": "neg_log_loss", "error_score": "raise"}
    expected = cross_val_score(*arguments, **options)
    assert_array_equal(cross_val_score(*arguments, **options, n_jobs=2), expected)


def test_charrnn_does_not_import_scikit_learn():
    script = "import sys, charrnn; charrnn.Regressor; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
