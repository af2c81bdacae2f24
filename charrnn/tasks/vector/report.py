"""Explains a number or a set of labels by the network, the n-gram model and each character."""

from collections.abc import Sequence
from typing import Any

from charrnn.backends.base import Backend
from charrnn.model.model import Model
from charrnn.report.json_values import Json, find_top_indices, round_to_list
from charrnn.tasks.supervised.ngram_model import MAX_CHARACTERS
from charrnn.tasks.supervised.report import ReportSection, ReportText

TOP_K = 8


def explain_examples(model: Model, texts: Sequence[ReportText], backend: Backend) -> list[Json]:
    """Return the highest outputs of each of `texts`, and the occlusion effects on the first."""
    predictor: Any = model.metadata.spec.build_predictor(model, backend, {})
    examples = []
    for text in texts:
        # Variant 0 is the original text, and variant n + 1 has character n occluded.
        variants = [text.model_input, *text.make_occluded_variants(model.metadata)]
        network_outputs = predictor.compute_network_logits(variants)
        ngram_outputs = predictor.ngram_model.compute_logits(variants)
        outputs = network_outputs + ngram_outputs
        top_ids = find_top_indices(outputs[:1], TOP_K)[0]
        answer = predictor.decode_outputs(outputs[:1], 1)[0][0].text
        examples.append(
            {
                **text.to_json(model.metadata),
                "answer": answer.replace("\t", ", "),
                "labels": [predictor.label_names[label_id] for label_id in top_ids],
                "network": round_to_list(network_outputs[0, top_ids]),
                "ngrams": round_to_list(ngram_outputs[0, top_ids]),
                "effects": round_to_list(outputs[0, top_ids[0]] - outputs[1:, top_ids[0]]),
                **predictor.describe_outputs(),
            }
        )
    return examples


SECTION = ReportSection("outputs", explain_examples, MAX_CHARACTERS)
