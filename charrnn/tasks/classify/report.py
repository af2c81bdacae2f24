"""Explains a predicted label by the network's logits, the n-gram logits and each character."""

from collections.abc import Sequence

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Backend
from charrnn.data.packing import PackedBatch
from charrnn.model.model import Model
from charrnn.nn.softmax import softmax
from charrnn.report.json_values import Json, find_top_indices, round_to_list
from charrnn.tasks.classify.network import ClassifierNetwork
from charrnn.tasks.classify.predictor import MAX_NETWORK_CHARACTERS, LabelPredictor
from charrnn.tasks.supervised.ngram_model import MAX_CHARACTERS
from charrnn.tasks.supervised.report import ReportSection, ReportText

TOP_K = 5


def explain_examples(model: Model, texts: Sequence[ReportText], backend: Backend) -> list[Json]:
    """Return the top labels, occlusion effects and pooling weights for each of `texts`."""
    predictor = LabelPredictor(model, backend)
    inputs = [text.model_input[:MAX_NETWORK_CHARACTERS] for text in texts]
    pooling_weights = predictor.map_batches(inputs, _compute_pooling_weights)
    examples = []
    for text, weights in zip(texts, pooling_weights, strict=True):
        # Variant 0 is the original text, and variant n + 1 has character n occluded.
        variants = [text.model_input, *text.make_occluded_variants(model.metadata)]
        logits = np.stack(
            [
                predictor.compute_network_logits(variants),
                predictor.ngram_model.compute_logits(variants),
            ]
        )
        original_logits = logits[:, 0]  # (2, labels)
        total_logits = original_logits.sum(axis=0)
        top_ids = find_top_indices(total_logits[None], TOP_K)[0]
        margins = logits[:, :, top_ids[0]] - logits[:, :, top_ids[1]]
        # The softmax is shift-invariant, so centering changes no probability.
        centered_logits = original_logits - original_logits.mean(axis=1, keepdims=True)
        components = {
            name: {
                "logits": round_to_list(centered_logits[index, top_ids]),
                "topLabel": predictor.label_names[original_logits[index].argmax()],
                "effects": round_to_list(margins[index, 0] - margins[index, 1:]),
            }
            for index, name in enumerate(("network", "ngrams"))
        }
        examples.append(
            {
                **text.to_json(model.metadata),
                "answer": predictor.label_names[top_ids[0]],
                "labels": [predictor.label_names[label_id] for label_id in top_ids],
                "probabilities": round_to_list(softmax(total_logits)[top_ids]),
                **components,
                "pooling": round_to_list(weights),
            }
        )
    return examples


def _compute_pooling_weights(
    network: ClassifierNetwork, batch: PackedBatch, _: Ints
) -> list[Floats]:
    """Return each text's attention weights, for its characters and its end token."""
    network.forward(batch)
    weights = network.pooling.arguments.weights
    return [weights[row, :length].copy() for row, length in enumerate(batch.lengths[0])]


SECTION = ReportSection("label", explain_examples, MAX_CHARACTERS)
