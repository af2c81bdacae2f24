"""Builds the network of a language model."""

from dataclasses import replace

from charrnn.config.schema import Architecture
from charrnn.nn.contexts import ContextLanguageNetwork
from charrnn.nn.encoder import Feature
from charrnn.nn.language import LanguageNetwork


def build_language_network(
    architecture: Architecture, vocabulary_size: int, label_count: int = 0
) -> LanguageNetwork:
    """Return an unbound network, conditioned on a label at every step if `label_count` > 0.

    A conditioned network is only for training, on batches that have a `labels` field. For
    inference, the model adds one label's vector to the token embedding table, which gives a
    plain network.
    """
    features = [Feature("labels", label_count)] if label_count else []
    if architecture.ngram_order:
        return ContextLanguageNetwork(architecture, vocabulary_size, *features)
    if architecture.cell != "jordan":
        return LanguageNetwork(architecture, vocabulary_size, *features)
    from charrnn.lessons.jordan import convert_to_jordan

    elman_architecture = replace(architecture, cell="vanilla", layers=1)
    return convert_to_jordan(LanguageNetwork(elman_architecture, vocabulary_size, *features))
