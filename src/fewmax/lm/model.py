"""A trained language model: its methods on text, saving and loading."""

import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewmax._app.devices import resolve_device
from fewmax._app.settings import MAX_SEED, check_count
from fewmax._errors import InputError, option
from fewmax._io.files import locked
from fewmax.lm.corpus import refuse_unknown, stream_file
from fewmax.lm.networks import NETWORKS, Network, State
from fewmax.lm.reading import Reading
from fewmax.lm.results import END_OF_LINE_LABEL, LineScore, TextEvaluation, perplexity
from fewmax.lm.scoring.lines import TextScorer
from fewmax.lm.scoring.network_scorer import DecoderState, NetworkScorer
from fewmax.lm.scoring.streams import TOKENS_AT_ONCE, score_stream, summarize
from fewmax.lm.settings import Settings, parameter_count
from fewmax.lm.storage import folder as model_files
from fewmax.lm.storage import metrics
from fewmax.text.reader import Source
from fewmax.text.size import TextSize
from fewmax.text.tokenizers import UNKNOWN
from fewmax.text.vocabulary import END_OF_LINE, Vocabulary


class LanguageModel:
    """A trained language model, with its tokenizer and vocabulary.

    Get one from `train` or `load`: the constructor is not public. `settings` has its settings.
    """

    def __init__(self, network: Network, vocabulary: Vocabulary, settings: Settings) -> None:
        self.settings = settings
        self._network = network.eval()
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer(settings.tokenizer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Cached scorers are made anew, since those of another release may not work."""
        vars(self).update({key: state[key] for key in state.keys() - {"_scorer", "_id_scorers"}})

    def __repr__(self) -> str:
        model, loss, dim = self.settings.model, self.settings.loss, self.settings.dim
        return f"<LanguageModel: {model}, loss {loss}, {len(self._vocabulary):,} words, dim {dim}>"

    @property
    def self_normalized(self) -> bool:
        """Whether `score` can skip the sum over the vocabulary, under `self_normalized=True`."""
        return self._network.head.self_normalized

    def evaluate(
        self,
        file: Source,
        *,
        encoding: str = "utf-8",
        field: str | None = None,
        ids: bool = False,
        verbatim: bool = False,
    ) -> TextEvaluation:
        """The exact perplexity of a file or folder read as one stream, and log Z over it.

        The text is read in the model's letter case, and refused if most of its words are unknown.
        `verbatim` turns both off. With `ids`, each line starts with an id, which is left out.
        """
        size, vocabulary = TextSize(), self._vocabulary
        reading = Reading(encoding=encoding, field=field, ids=ids, verbatim=verbatim)
        blocks = reading.blocks([file], self._scorer.spelling)
        stream = stream_file(file, size.count(blocks), self._tokenizer)
        if not verbatim:
            refuse_unknown(file, stream, vocabulary)
        new_ids = vocabulary.encode(stream.tokens)
        unknown = np.flatnonzero(new_ids == vocabulary.unknown_id).tolist()
        if not vocabulary.subwords:  # a text that has <unk> has no spelling to pay for
            unknown = [index for index in unknown if stream.tokens[index] != UNKNOWN]
        shares = self._scorer.unknown_words.log_shares([stream.tokens[index] for index in unknown])
        parts = score_stream(self._network, stream.renumber(new_ids))
        result = summarize(parts, vocabulary.unknown_id)
        nll = result.tokens * math.log(result.perplexity) - float(shares @ stream.counts[unknown])
        return TextEvaluation(
            **vars(result),
            word_perplexity=perplexity(nll / size.words),
            bits_per_byte=nll / math.log(2) / size.bytes,
            words=size.words,
            bytes=size.bytes,
        )

    def score(
        self,
        lines: Iterable[str],
        *,
        exact: bool = False,
        self_normalized: bool = False,
        verbatim: bool = False,
    ) -> list[LineScore]:
        """The natural-log probability of each line on its own, end token included.

        An unknown word gets a share of the probability of `<unk>`, where `evaluate` gives it the
        whole. A string with line ends gets the sum of its lines' scores.

        Args:
            lines: the texts to score.
            exact: sum over the vocabulary in float32. By default a CPU sums a large one in 8-bit
                integers, and scores only its likeliest words exactly.
            self_normalized: skip that sum, if the model is `self_normalized`. A word then costs
                one dot product, but its score can be several nats off, and above 0.
            verbatim: do not read the lines in the model's letter case and spacing.
        """
        score_ids = self._id_scorer(exact, self_normalized).score_lines
        return self._scorer.score(lines, score_ids, verbatim)

    @property
    def tokens(self) -> tuple[str, ...]:
        """The vocabulary, with "</s>" for the end of a line."""
        return self._labels

    @functools.cached_property
    def _labels(self) -> tuple[str, ...]:
        tokens = self._vocabulary.tokens
        return tuple(END_OF_LINE_LABEL if token == END_OF_LINE else token for token in tokens)

    def tokenize(self, text: str) -> list[str]:
        """The tokens of a line, without its end, as `score` reads it."""
        return self._tokenizer.split(self._scorer.spelling(text))

    def start(self, count: int = 1) -> DecoderState:
        """The state of `count` prefixes at the start of a line."""
        check_count("count", count)
        return self._id_scorer(exact=True).start()[[0] * count]

    def step(
        self,
        state: DecoderState,
        tokens: Sequence[str],
        *,
        exact: bool = False,
        self_normalized: bool = False,
    ) -> tuple[Tensor, DecoderState]:
        """Add a token to each prefix. Returns their log-probabilities, and the new state.

        Over a line's tokens and "</s>" they sum to its `score`, and the options mean the same.
        """
        ids, shares = self._encode(tokens)
        if len(ids) != len(state):
            raise ValueError(f"got {len(ids)} tokens for a state of {len(state)} prefixes")
        scorer = self._id_scorer(exact, self_normalized)
        scores = scorer.log_probs(state.hidden, ids) + shares
        return scores, scorer.step(state.memory, ids) if len(state) else state

    @torch.no_grad()
    def next_scores(
        self,
        state: DecoderState,
        candidates: Sequence[str] | None = None,
        *,
        exact: bool = False,
        self_normalized: bool = False,
    ) -> Tensor:
        """What `step` would give each candidate after each prefix: (prefixes, candidates).

        It does not run the network. Without `candidates`, it gives the exact log-probabilities of
        all `tokens`, with the whole of `<unk>`'s.
        """
        if candidates is None:
            return self._network.head.log_prob(state.hidden)
        ids, shares = self._encode(candidates)
        pairs = ids.expand(len(state), -1)
        return self._id_scorer(exact, self_normalized).log_probs(state.hidden, pairs) + shares

    def _encode(self, tokens: Sequence[str]) -> tuple[Tensor, Tensor]:
        if isinstance(tokens, str) or not all(isinstance(token, str) for token in tokens):
            raise TypeError("give a list of tokens, each a string; `tokens` has one for each id")
        spelled = [END_OF_LINE if token == END_OF_LINE_LABEL else token for token in tokens]
        ids, shares = map(torch.from_numpy, self._scorer.encode(spelled))
        device = self._network.device
        return ids.to(device, torch.long), shares.to(device, torch.float32)

    def _id_scorer(self, exact: bool, self_normalized: bool = False) -> NetworkScorer:
        """Scorers are kept, since the default one builds an 8-bit copy of the table."""
        if (key := (exact, self_normalized)) not in self._id_scorers:
            self._id_scorers[key] = NetworkScorer(
                self._network, self.settings.loss, exact=exact, self_normalized=self_normalized
            )
        return self._id_scorers[key]

    @functools.cached_property
    def _id_scorers(self) -> dict[tuple[bool, bool], NetworkScorer]:
        return {}

    def unknown_words(self, text: str) -> list[str]:
        """The tokens of `text` that the model reads as `<unk>`."""
        tokens = self.tokenize(text)
        is_unknown = self._vocabulary.encode(tokens) == self._vocabulary.unknown_id
        return [tokens[position] for position in np.flatnonzero(is_unknown)]

    @torch.no_grad()
    def predict(self, text: str, *, top: int = 10) -> list[tuple[str, float]]:
        """The likeliest tokens after `text`, the start of a line, with exact probabilities."""
        check_count("top", top)
        hidden, _ = self._run_prefix(self._tokenizer.split_prefix(self._scorer.spelling(text)))
        log_probs, ids = self._network.head.topk(hidden, min(top, len(self._vocabulary)))
        labels = [self.tokens[index] for index in ids.tolist()]
        return list(zip(labels, log_probs.exp().tolist(), strict=True))

    @torch.no_grad()
    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 100,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """A line that begins with `prompt`, sampled up to its end token or `max_tokens` more.

        It adds at least one token, and never `<unk>`. A temperature of 0 takes the likeliest token
        each time. Without `seed`, it follows `torch.manual_seed`.
        """
        check_count("max_tokens", max_tokens)
        if not 0 <= temperature < math.inf:
            raise InputError(f"{option('temperature')} must be 0 or more; got {temperature}")
        generator = None if seed is None else torch.Generator().manual_seed(seed & MAX_SEED)
        network, vocabulary = self._network, self._vocabulary
        tokens = self._tokenizer.split_prefix(self._scorer.spelling(prompt))
        hidden, state = self._run_prefix(tokens)
        for added in range(max_tokens):
            # The Gumbel-max trick: it needs no division by the temperature, and no cap on V.
            noise = torch.empty(len(vocabulary), dtype=torch.float64)
            noise = -noise.exponential_(generator=generator).clamp_(min=1e-300).log_()
            scores = network.head.log_prob(hidden).view(-1).cpu() + temperature * noise
            scores[vocabulary.unknown_id] = -math.inf
            if not added:
                scores[vocabulary.end_id] = -math.inf
            chosen = int(scores.argmax())
            if chosen == vocabulary.end_id:
                break
            tokens.append(vocabulary.tokens[chosen])
            hidden, state = network(torch.tensor([[chosen]], device=network.device), state)
        return self._tokenizer.join(tokens)

    def save(self, folder: Source, *, overwrite: bool = False) -> None:
        """The same as `lm.save(model, folder)`."""
        folder = Path(folder)
        description = model_files.Description(settings=self.settings, vocabulary=self._vocabulary)
        with locked(folder, argument="folder"):
            model_files.check_replaceable(folder, overwrite, "folder")
            model_files.check_subwords_replaceable(folder, self._vocabulary, "folder")
            model_files.write(folder, description, self._network.arrays(), None)
            if overwrite and metrics.is_own_log(folder):  # it describes the replaced model
                (folder / model_files.METRICS).unlink(missing_ok=True)

    @functools.cached_property
    def _scorer(self) -> TextScorer:
        return TextScorer(self._tokenizer, self._vocabulary)

    def _run_prefix(self, tokens: list[str]) -> tuple[Tensor, State | None]:
        """The hidden vector and the state after the first `tokens` of a line."""
        ids = torch.from_numpy(self._scorer.encode([END_OF_LINE, *tokens])[0])
        state = None
        for part in ids.to(self._network.device).split(TOKENS_AT_ONCE):
            hidden, state = self._network(part[:, None], state)
        return hidden[-1, 0], state


def save(model: LanguageModel, folder: Source, *, overwrite: bool = False) -> None:
    """Write a model where `load` can open it.

    `overwrite` replaces a model in `folder`, and removes the checkpoint and metrics of its run.
    """
    model.save(folder, overwrite=overwrite)


def load(folder: Source, *, device: str = "auto") -> LanguageModel:
    """Open a folder that `train` wrote. Nothing in it is run or unpickled."""
    where, description = resolve_device(device), model_files.read_description(Path(folder))
    network = load_network(Path(folder), description).to(where)
    return LanguageModel(network, description.vocabulary, description.settings)


def load_network(folder: Path, description: model_files.Description) -> Network:
    """The stored network, on the CPU and in eval mode."""
    arrays = model_files.read_tensors(folder, model_files.WEIGHTS)
    settings, vocabulary = description.settings, description.vocabulary
    # Damaged settings must not make us allocate much more than the file holds.
    size = parameter_count(settings, len(vocabulary))
    if size > sum(array.size for array in arrays.values()) or settings.layers > len(arrays):
        raise model_files.mismatch(folder)
    with torch.random.fork_rng(devices=[]):  # loading keeps the caller's random state
        network = NETWORKS[settings.model](vocabulary, settings, blank=True)
    try:
        network.load_arrays(arrays)
    except RuntimeError:
        raise model_files.mismatch(folder) from None
    return network.eval()
