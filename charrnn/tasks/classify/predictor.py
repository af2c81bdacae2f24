"""Inference for a classifier: the sum of the network's and the n-gram model's logits."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.data.packing import PackedBatch
from charrnn.model.metadata import ModelMetadata
from charrnn.nn.softmax import softmax
from charrnn.tasks.classify.network import ClassifierNetwork
from charrnn.tasks.predictor import MAX_BATCH_CHARACTERS, MAX_LOGITS, Prediction, Predictor
from charrnn.tasks.supervised.ngram_model import FeatureSet, NgramModel

MAX_NETWORK_CHARACTERS = (
    255  # characters of a text that the network reads; the n-gram model reads more
)


def get_feature_set(metadata: ModelMetadata) -> FeatureSet:
    """Return the n-gram features of the classifier that `metadata` describes."""
    if metadata.has_version_2_ngrams:
        return FeatureSet.VERSION_2
    return FeatureSet.FOLDED if metadata.normalization.folds_case else FeatureSet.CASED


class LabelPredictor(Predictor):
    """Predicts one of C labels for each of N texts."""

    @cached_property
    def ngram_model(self) -> NgramModel:
        features = get_feature_set(self.metadata)
        return NgramModel.from_tensors(self.model.statistics, features, self._workers.backend.name)

    def compute_network_logits(self, texts: Sequence[str]) -> Floats:
        """Return the logits (N, C) of the network alone for `texts`."""

        def run_batch(network: ClassifierNetwork, batch: PackedBatch, _: Ints) -> list[Floats]:
            return list(network.head.compute_logits(network.forward(batch)).copy())

        return np.array(
            self.map_batches([text[:MAX_NETWORK_CHARACTERS] for text in texts], run_batch)
        )

    def compute_probabilities(self, texts: Sequence[str]) -> Floats:
        """Return the probabilities (N, C) for the prepared `texts`."""
        return softmax(self._compute_ensemble_logits(texts))

    def predict_top_k(self, texts: Sequence[str], top_k: int) -> list[list[Prediction]]:
        predictions: list[list[Prediction]] = []
        block_size = max(1, MAX_LOGITS // len(self.label_names))
        for start in range(0, len(texts), block_size):
            block = list(map(self.prepare_text, texts[start : start + block_size]))
            probabilities = self.compute_probabilities(block)
            if top_k == 1:
                top_ids = probabilities.argmax(axis=1)[:, None]
            else:
                top_ids = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
            top_probabilities = np.take_along_axis(probabilities, top_ids, 1).tolist()
            predictions += (
                [
                    Prediction(self.label_names[label_id], probability)
                    for label_id, probability in zip(*row, strict=True)
                ]
                for row in zip(top_ids.tolist(), top_probabilities, strict=True)
            )
        return predictions

    def count_predictions(self, text: str, target: str) -> int:
        return 1

    def compute_target_logits(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> list[tuple[Floats, Ints]]:
        label_ids = self.metadata.labels.build_id_map()
        target_ids = np.array([label_ids.get(target, -1) for target in targets])
        logits = self._compute_ensemble_logits(texts)
        return list(zip(logits[:, None], target_ids[:, None], strict=True))

    def evaluate_batch(
        self, texts: Sequence[str], targets: Sequence[str]
    ) -> tuple[list[tuple[Floats, Ints]], list[str]]:
        results = self.compute_target_logits(texts, targets)
        return results, [self.label_names[logits.argmax()] for logits, _ in results]

    def _compute_ensemble_logits(self, texts: Sequence[str]) -> Floats:
        return self.compute_network_logits(texts) + self.ngram_model.compute_logits(texts)

    def _get_max_batch_characters(self) -> int:
        # A text has only one row of logits, so MAX_LOGITS is no constraint.
        return MAX_BATCH_CHARACTERS
