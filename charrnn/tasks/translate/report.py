"""Explains a translation by each output token's probability and attention weights."""

from collections.abc import Sequence

import numpy as np

from charrnn.arrays import Ints
from charrnn.backends.base import Backend
from charrnn.data.packing import PackedBatch, Placement, add_decoder_targets
from charrnn.model.model import Model
from charrnn.nn.softmax import softmax
from charrnn.report.json_values import Json, encode_quantized, round_to_list
from charrnn.tasks.supervised.report import ReportSection, ReportText
from charrnn.tasks.translate.network import TranslatorNetwork
from charrnn.tasks.translate.predictor import TranslationPredictor, encode_target, split_target


def explain_examples(model: Model, texts: Sequence[ReportText], backend: Backend) -> list[Json]:
    """Return the predicted tokens, their probabilities and the attention for each of `texts`."""
    predictor = TranslationPredictor(model, backend, beam_width=None)
    metadata = model.metadata
    inputs = [text.model_input for text in texts]
    translations = [prediction.text for (prediction,) in predictor.predict_top_k(inputs, 1)]
    label_ids = metadata.labels.build_id_map()
    target_ids = [np.array(encode_target(text, metadata, label_ids)) for text in translations]
    lengths = np.array(list(map(len, target_ids)))

    def decode(network: TranslatorNetwork, batch: PackedBatch, text_indices: Ints) -> list[Json]:
        """Rerun the decoder on the translations with teacher forcing."""
        row_count = len(text_indices)
        placement = Placement.create_unpacked(np.full(row_count, len(batch.inputs)))
        targets = np.concatenate([target_ids[index] for index in text_indices])
        forced_batch = add_decoder_targets(batch, placement, lengths[text_indices], targets)
        probabilities = softmax(network.head.compute_logits(network.forward(forced_batch)))
        results = []
        for row, index in enumerate(text_indices):
            steps = row + row_count * np.arange(lengths[index])
            result: Json = {"probabilities": round_to_list(probabilities[steps, target_ids[index]])}
            if network.combine:  # (tokens, characters), both including the end token
                weights = network.attention.arguments.weights[steps, : batch.lengths[0, row]]
                result["attention"] = encode_quantized(weights)
            results.append(result)
        return results

    results = predictor.map_batches(inputs, decode, lengths)
    return [
        {
            **text.to_json(metadata),
            "answer": translation,
            "tokens": [*split_target(translation, metadata), None],
            **result,
        }
        for text, translation, result in zip(texts, translations, results, strict=True)
    ]


SECTION = ReportSection("attention", explain_examples)
