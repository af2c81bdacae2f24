"""Explains each word's tag by its alternatives, and by the effect of occluding each word."""

from collections.abc import Sequence

import numpy as np

from charrnn.backends.base import Backend
from charrnn.model.model import Model
from charrnn.nn.softmax import softmax
from charrnn.report.json_values import Json, round_to_list
from charrnn.tasks.supervised.report import ReportSection, ReportText
from charrnn.tasks.words import bio
from charrnn.tasks.words.predictor import WordPredictor
from charrnn.tasks.words.tokenizer import split_tokens

UNKNOWN_WORD = "\U0010ffff"  # a noncharacter, so neither it nor its features are in a vocabulary


def explain_examples(model: Model, texts: Sequence[ReportText], backend: Backend) -> list[Json]:
    """Return each text's words, their predicted tags and best alternatives, and the effects."""
    predictor = WordPredictor(model, backend)
    metadata = model.metadata
    ids_by_tag = metadata.labels.build_id_map()
    predictions = predictor.predict_top_k([text.model_input for text in texts], 1)
    examples = []
    for text, (prediction,) in zip(texts, predictions, strict=True):
        words = split_tokens(text.model_input, metadata.task_config.tag_unit)
        positions = np.arange(len(words))
        variants = [[*words[:index], UNKNOWN_WORD, *words[index + 1 :]] for index in positions]
        # (1 + occluded word, tagged word, tag)
        logits = np.array(predictor.compute_logits([words, *variants]))
        tag_ids = np.array([ids_by_tag[tag] for tag in bio.split_tags(prediction.text)])
        other_logits = logits[0].copy()
        other_logits[positions, tag_ids] = -np.inf
        top_ids = np.stack([tag_ids, other_logits.argmax(1)], 1)
        margins = logits[:, positions, top_ids[:, 0]] - logits[:, positions, top_ids[:, 1]]
        examples.append(
            {
                **text.to_json(metadata),
                "answer": prediction.text,
                "words": words,
                "tags": [[metadata.labels.names[tag_id] for tag_id in row] for row in top_ids],
                "probabilities": round_to_list(np.take_along_axis(softmax(logits[0]), top_ids, 1)),
                # (tagged word, occluded word)
                "effects": (margins[0] - margins[1:]).T.astype(float).round(2).tolist(),
            }
        )
    return examples


SECTION = ReportSection("words", explain_examples)
