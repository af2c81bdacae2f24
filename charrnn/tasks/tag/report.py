"""Explains each predicted tag by the contributions of each direction and of nearby characters."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from charrnn.arrays import Floats, Ints
from charrnn.backends.base import Backend
from charrnn.data import edits
from charrnn.data.packing import PackedBatch
from charrnn.model.metadata import ModelMetadata
from charrnn.model.model import Model
from charrnn.nn.softmax import softmax
from charrnn.report.json_values import Json, encode_quantized, find_top_indices, round_to_list
from charrnn.tasks.supervised.calibration import FORBIDDEN_LOGIT
from charrnn.tasks.supervised.report import ReportSection, ReportText
from charrnn.tasks.tag.network import TaggerNetwork
from charrnn.tasks.tag.predictor import TagPredictor

TOP_K = 3
MAX_UNITS_PER_DIRECTION = 16
CONTEXT_RADIUS = 12  # characters on either side of a tag whose occlusion effects are shown


def explain_examples(model: Model, texts: Sequence[ReportText], backend: Backend) -> list[Json]:
    """Return the top tags, their margins' components and the states for each of `texts`."""
    predictor = TagPredictor(model, backend)
    metadata = model.metadata
    weight = model.parameters.tensors["head.weight"]
    bias = model.parameters.tensors["head.bias"]
    inputs = [text.model_input for text in texts]
    hidden_size = metadata.architecture.hidden

    def compute_outputs(
        network: TaggerNetwork, batch: PackedBatch, _: Ints
    ) -> list[tuple[Floats, ...]]:
        """Return each text's top-layer states, logits, and biases plus word logits, by position."""
        h = network.forward(batch)
        logits = network.head.compute_logits(h)
        biases = predictor.add_word_logits(np.broadcast_to(bias, logits.shape), batch)
        logits = predictor.mask_logits(predictor.add_word_logits(logits, batch), batch)
        outputs = (_split_by_text(values, batch) for values in (h, logits, biases))
        return list(zip(*outputs, strict=True))

    states, logits, biases = zip(*predictor.map_batches(inputs, compute_outputs), strict=True)
    top_ids = [find_top_indices(text_logits, TOP_K) for text_logits in logits]
    # A tag's margin over the runner-up is this vector times h, plus a bias: (T, directions * H).
    readouts = [weight[tag_ids[:, 0]] - weight[tag_ids[:, 1]] for tag_ids in top_ids]
    occluded_margins = _compute_occluded_margins(predictor, texts, readouts)

    examples = []
    for index, (prediction,) in enumerate(predictor.predict_top_k(inputs, 1)):
        text = inputs[index]
        # An edit may append to a text, so the end token has a tag too.
        tag_count = len(text) if metadata.task_config.target_separator else len(text) + 1
        h = states[index].reshape(len(states[index]), -1, hidden_size)[:tag_count]
        tag_ids = top_ids[index][:tag_count]
        text_logits = logits[index][:tag_count]
        # (T, directions)
        contributions = (h * readouts[index][:tag_count].reshape(h.shape)).sum(axis=2)
        probabilities = np.take_along_axis(softmax(text_logits), tag_ids, 1)
        tag_biases = np.take_along_axis(biases[index][:tag_count], tag_ids, 1)
        # (occluded position, tagged position)
        effects = contributions.sum(axis=1) - occluded_margins[index][:, :tag_count]
        # Forbidden edits are omitted, so a tag may have no runner-up.
        is_allowed = np.take_along_axis(text_logits, tag_ids, 1) > FORBIDDEN_LOGIT / 2
        nearby_effects = [
            effects[max(0, t - CONTEXT_RADIUS) : t + CONTEXT_RADIUS + 1, t]
            for t in range(tag_count)
        ]
        examples.append(
            {
                **texts[index].to_json(metadata),
                "answer": prediction.text,
                "tags": [
                    [
                        _format_tag(tag, text[t : t + 1], metadata)
                        for tag in tag_ids[t, is_allowed[t]]
                    ]
                    for t in range(tag_count)
                ],
                "probabilities": round_to_list(probabilities),
                "contributions": round_to_list(contributions),
                "bias": round_to_list(tag_biases[:, 0] - tag_biases[:, 1]),
                "states": encode_quantized(h[:, :, :MAX_UNITS_PER_DIRECTION]),
                "unitCount": min(MAX_UNITS_PER_DIRECTION, hidden_size),
                "contextRadius": CONTEXT_RADIUS,
                "effects": [row.astype(float).round(2).tolist() for row in nearby_effects],
            }
        )
    return examples


def _compute_occluded_margins(
    predictor: TagPredictor, texts: Sequence[ReportText], readouts: list[Floats]
) -> list[Floats]:
    """Return each text's tag margins (occluded position, T), excluding the bias."""
    variants = [text.make_occluded_variants(predictor.metadata) for text in texts]
    text_indices = np.repeat(np.arange(len(texts)), list(map(len, variants)))

    def compute_margins(
        network: TaggerNetwork, batch: PackedBatch, variant_indices: Ints
    ) -> list[Floats]:
        states = _split_by_text(network.forward(batch), batch)
        rows = zip(states, text_indices[variant_indices], strict=True)
        return [np.einsum("th,th->t", h, readouts[text_index]) for h, text_index in rows]

    margins = iter(predictor.map_batches(list(chain(*variants)), compute_margins))
    return [np.stack([next(margins) for _ in text_variants]) for text_variants in variants]


def _split_by_text(values: Floats, batch: PackedBatch) -> list[Floats]:
    """Split `values` (T * B, D) into one (length, D) array for each text of `batch`."""
    values = values.reshape(*batch.inputs.shape, -1)
    return [values[:length, row].copy() for row, length in enumerate(batch.lengths[0])]


def _format_tag(tag_id: int, character: str, metadata: ModelMetadata) -> str:
    """Return the tag's name or, if it is an edit, the result of applying it to `character`."""
    name = metadata.labels.names[tag_id]
    if metadata.task_config.target_separator:
        return name
    return edits.apply_edits(character, [name, edits.KEEP][: len(character) + 1])


SECTION = ReportSection("directions", explain_examples)
