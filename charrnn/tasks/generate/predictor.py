"""A language model's predictors: beam search for completions, and for filling blanks."""

import math
import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from charrnn.arrays import Bools, Floats, Ints
from charrnn.backends.base import Backend, Resets
from charrnn.config.schema import CompletionConfig
from charrnn.data.vocabulary import to_code_points
from charrnn.decoding import beam_search
from charrnn.decoding.generator import get_banned_ids
from charrnn.decoding.request import get_default_length
from charrnn.model.model import Model
from charrnn.nn.head import MAX_LOGITS_PER_CHUNK
from charrnn.nn.language import LanguageNetwork
from charrnn.nn.softmax import log_softmax, softmax
from charrnn.tasks.predictor import MAX_BATCH_CHARACTERS, BasePredictor, Prediction

MAX_WORD_LENGTH = 60
MAX_HYPOTHESES = 2048  # in one forward pass
# For each text, the (log probability, tokens) of its best hypotheses, as `search_beam` returns.
SearchResults = list[list[tuple[float, list[int]]]]


def build_language_predictor(
    model: Model, backend: Backend, beam_width: int | None, completion_config: CompletionConfig
) -> BasePredictor:
    """Return a `BlankFiller` if `completion_config.blank` is set, and a `Completer` otherwise."""
    predictor_class = BlankFiller if completion_config.blank else Completer
    return predictor_class(model, backend, beam_width, completion_config)


class _LanguagePredictor(BasePredictor):
    """Runs a beam search in which a symbol's token is its id plus 1, because 0 is the end token."""

    max_text_length = 100_000

    def __init__(
        self,
        model: Model,
        backend: Backend,
        beam_width: int | None,
        completion_config: CompletionConfig,
    ) -> None:
        super().__init__(model, backend, beam_width)
        self.completion_config = completion_config
        self.vocabulary = self.metadata.vocabulary
        # Masks over the vocabulary.
        self.is_banned = np.zeros(len(self.vocabulary), bool)
        self.is_banned[get_banned_ids(self.metadata)] = True
        self.ends_record = np.arange(len(self.vocabulary)) == self.vocabulary.end_id
        self.ends_line = self.ends_record.copy()
        if "\n" in self.vocabulary.symbols:
            self.ends_line[self.vocabulary.symbols.index("\n")] = True

    def predict_top_k(self, texts: Sequence[str], top_k: int) -> list[list[Prediction]]:
        predictions: dict[int, list[Prediction]] = {}

        def run_batch(network: LanguageNetwork, indices: Ints) -> None:
            results = self._search_batch(network, [texts[index] for index in indices], top_k)
            for index, hypotheses in zip(indices.tolist(), results, strict=True):
                predictions[index] = [
                    Prediction(self._format_output(texts[index], tokens), min(1.0, math.exp(score)))
                    for score, tokens in hypotheses
                ]

        order = np.argsort([len(text) for text in texts], kind="stable")
        max_hypotheses = min(MAX_HYPOTHESES, MAX_LOGITS_PER_CHUNK // len(self.vocabulary))
        max_batch_size = max(1, max_hypotheses // max(self.beam_width, top_k))
        worker_count = self._workers.backend.worker_count
        batch_count = max(-(-len(texts) // max_batch_size), min(len(texts), worker_count))
        self._workers.run_work_queue(run_batch, np.array_split(order, batch_count), max_hypotheses)
        return [predictions[index] for index in range(len(texts))]

    @abstractmethod
    def _search_batch(
        self, network: LanguageNetwork, texts: list[str], top_k: int
    ) -> SearchResults:
        """Return up to `top_k` hypotheses for each of `texts`."""

    @abstractmethod
    def _format_output(self, text: str, tokens: list[int]) -> str:
        """Return `text` with the `tokens` of one hypothesis inserted."""

    def _encode_text(self, text: str) -> Ints:
        if self.metadata.text_format.bytes:
            text = text.encode("utf-8", "surrogateescape").decode("latin-1")
        return self.vocabulary.encode(to_code_points(text))

    def _decode_tokens(self, tokens: Sequence[int] | Ints) -> str:
        text = self.vocabulary.decode(np.array(tokens, np.int64) - 1)
        is_bytes = self.metadata.text_format.bytes
        return text.encode("latin-1").decode("utf-8", "surrogateescape") if is_bytes else text

    def _prefill_state(self, network: LanguageNetwork, prompts: list[Ints]) -> tuple[Floats, Ints]:
        """Return the state before the last id of each of `prompts`, and those ids (B,).

        Each prompt is preceded by the start symbol, which is the last id of an empty one.
        """
        # The prompts are right-aligned, and the state is reset where each one starts.
        step_count = max(map(len, prompts)) + 1
        state = network.make_zero_state(len(prompts))
        inputs = np.full((step_count, len(prompts)), self.vocabulary.start_id)
        resets = np.zeros(inputs.shape, bool)
        for row, ids in enumerate(prompts):
            inputs[step_count - len(ids) :, row] = ids
            resets[step_count - len(ids) - 1, row] = True
        chunk_length = max(1, MAX_BATCH_CHARACTERS // len(prompts))
        for start in range(0, step_count - 1, chunk_length):
            chunk = slice(start, min(start + chunk_length, step_count - 1))
            _, state = network.forward(inputs[chunk], Resets(resets[chunk]), state)
        state[resets[-1]] = 0
        return state, inputs[-1]


class Completer(_LanguagePredictor):
    """Completes each text to the end of its word, line or record.

    A completion's probability is that of its new characters, followed by any terminator.
    """

    default_beam_width = 16

    def _search_batch(
        self, network: LanguageNetwork, texts: list[str], top_k: int
    ) -> SearchResults:
        text_format = self.metadata.text_format
        until = self.completion_config.until or ("record" if text_format.has_records else "word")
        is_word_symbol = _find_word_symbols(self.vocabulary.symbols, text_format.bytes)
        is_end = self.ends_record if until == "record" else self.ends_line
        # The terminators (2, V): in row 1 after a symbol of a word, and in row 0 after any other.
        is_terminator = np.stack([is_end, ~is_word_symbol if until == "word" else is_end])
        is_excluded = is_terminator | self.is_banned
        state, last_prompt_ids = self._prefill_state(network, list(map(self._encode_text, texts)))

        def score_next_tokens(
            batch_indices: Ints, tokens: Ints, state: Floats
        ) -> tuple[Floats, Floats]:
            ids = np.where(tokens == beam_search.END_ID, last_prompt_ids[batch_indices], tokens - 1)
            logits, state = network.predict_logits(ids, state)
            probabilities = softmax(logits)
            mask_rows = is_word_symbol[ids].view(np.uint8)
            scores = np.empty((len(tokens), 1 + len(is_word_symbol)), np.float32)
            scores[:, beam_search.END_ID] = (probabilities * is_terminator[mask_rows]).sum(axis=1)
            scores[:, 1:] = probabilities
            np.log(np.maximum(scores, 1e-37), out=scores)
            scores[:, 1:][is_excluded[mask_rows]] = -np.inf
            return scores, state

        max_length = MAX_WORD_LENGTH if until == "word" else get_default_length(self.metadata)
        max_lengths = np.full(len(texts), max_length)
        return beam_search.search_beam(
            score_next_tokens, state, max_lengths, self.beam_width, top_k
        )

    def _format_output(self, text: str, tokens: list[int]) -> str:
        return text + self._decode_tokens(tokens)


class BlankFiller(_LanguagePredictor):
    """Replaces each blank in a line with one symbol.

    Every hypothesis is scored to the end of the line, so the text after a blank affects its symbol.
    A prediction's probability is normalized over all the ways to fill the blanks.
    """

    default_beam_width = 128
    # Markers in a template, which otherwise holds the ids of a line.
    _BLANK = -1
    _END = -2

    def _search_batch(
        self, network: LanguageNetwork, texts: list[str], top_k: int
    ) -> SearchResults:
        prompts = []
        suffixes = []  # from the first marker on
        for template in map(self._encode_template, texts):
            first_marker = int((template < 0).argmax())
            prompts.append(template[:first_marker])
            suffixes.append(template[first_marker:])
        state, last_prompt_ids = self._prefill_state(network, prompts)
        lengths = np.array([len(suffix) for suffix in suffixes])
        suffix_ids = np.concatenate(suffixes)
        offsets = np.cumsum(lengths) - lengths  # of each text's current position in `suffix_ids`
        blank_bias = np.where(self.is_banned | self.ends_line, -np.inf, 0).astype(np.float32)
        total_scores = np.zeros((len(texts), 1))  # of each hypothesis followed by each token

        # The search carries row indices as its state, so that it reports each hypothesis's parent.
        def score_next_tokens(
            batch_indices: Ints, tokens: Ints, parents: Ints
        ) -> tuple[Floats, Ints]:
            nonlocal state, total_scores, offsets
            ids = np.where(tokens == beam_search.END_ID, last_prompt_ids[batch_indices], tokens - 1)
            logits, state = network.predict_logits(ids, state[parents])
            log_probabilities = log_softmax(logits)
            expected_ids = suffix_ids[offsets[batch_indices]]
            scores = np.full((len(tokens), 1 + len(blank_bias)), -np.inf, np.float32)
            log_masses = np.zeros(len(tokens))  # of all the tokens that the template allows

            rows = np.flatnonzero(expected_ids >= 0)
            literal_scores = log_probabilities[rows, expected_ids[rows]]
            scores[rows, 1 + expected_ids[rows]] = log_masses[rows] = literal_scores
            rows = np.flatnonzero(expected_ids == self._BLANK)
            scores[rows, 1:] = log_probabilities[rows] + blank_bias
            log_masses[rows] = np.log(np.exp(scores[rows], dtype=float).sum(axis=1) + 1e-300)
            rows = np.flatnonzero(expected_ids == self._END)
            scores[rows, beam_search.END_ID] = log_masses[rows] = np.logaddexp.reduce(
                log_probabilities[rows][:, self.ends_line], axis=1, initial=-80
            )

            # Divide by the probability that the template matches at this position, which is one
            # constant for all the hypotheses of a line.
            prefix_scores = total_scores[parents, tokens]
            previous_mass = _logsumexp_by_group(prefix_scores, batch_indices)
            next_mass = _logsumexp_by_group(prefix_scores + log_masses, batch_indices)
            scores += (previous_mass - next_mass).astype(np.float32)[:, None]
            total_scores = prefix_scores[:, None] + scores
            offsets = offsets + 1
            return scores, np.arange(len(tokens))

        # The pruning margin, in nats, and the number of characters after which the model is assumed
        # to have forgotten a blank's symbol. Both grow with the beam, so a wide one is exhaustive.
        beam_width = max(self.beam_width, top_k)
        margin = 8 + beam_width / 32
        recombination_length = 6 + beam_width // 32
        results = beam_search.search_beam(
            score_next_tokens,
            np.arange(len(texts)),
            lengths,
            beam_width,
            top_k,
            margin,
            recombination_length,
        )
        return [
            [
                (score, np.array(tokens)[suffix[:-1] == self._BLANK].tolist())
                for score, tokens in hypotheses
            ]
            for hypotheses, suffix in zip(results, suffixes, strict=True)
        ]

    def _encode_template(self, text: str) -> Ints:
        """Return the ids of `text`, with _BLANK for each blank and a final _END."""
        literals = text.split(self.completion_config.blank)
        parts = [np.append(self._encode_text(literal), self._BLANK) for literal in literals]
        parts[-1][-1] = self._END
        return np.concatenate(parts)

    def _format_output(self, text: str, tokens: list[int]) -> str:
        literals = text.split(self.completion_config.blank)
        fills = [*(self._decode_tokens([token]) for token in tokens), ""]
        filled_text = "".join(map(str.__add__, literals, fills))
        # The bytes that a byte model puts in adjacent blanks may form one UTF-8 character.
        return filled_text.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def _logsumexp_by_group(values: np.ndarray, groups: Ints) -> np.ndarray:
    """Return, for each of `values`, the log-sum-exp of its group. Equal `groups` are adjacent."""
    is_first = np.append(True, groups[1:] != groups[:-1])
    return np.logaddexp.reduceat(values, np.flatnonzero(is_first))[np.cumsum(is_first) - 1]


@lru_cache(maxsize=8)
def _find_word_symbols(symbols: tuple[str | None, ...], is_bytes: bool) -> Bools:
    """Return a mask of the `symbols` that can be part of a word.

    These are letters, digits, combining marks, underscores, apostrophes, the unknown symbol and,
    if `is_bytes`, every non-ASCII byte.
    """
    is_word_symbol = [
        symbol is not None
        and (
            unicodedata.category(symbol)[0] in "LMN"
            or symbol in "_'’"
            or (is_bytes and symbol > "\x7f")
        )
        for symbol in symbols
    ]
    is_word_symbol[0] = not is_bytes  # the unknown symbol, or the byte NUL
    return np.array(is_word_symbol)
