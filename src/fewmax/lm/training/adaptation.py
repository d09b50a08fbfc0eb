"""`init`: start a run from a trained model, on another text with other words."""

import dataclasses
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from fewmax._app.arrays import Arrays
from fewmax._errors import InputError, option
from fewmax.lm.lexicon import Lexicon
from fewmax.lm.model import load_network
from fewmax.lm.networks import Network
from fewmax.lm.settings import Settings
from fewmax.lm.storage import folder as model_files
from fewmax.text.tokenizers import Jieba, make_tokenizer
from fewmax.text.vocabulary import Vocabulary

INHERITED = ("model", "dim", "layers", "context", "tied", "tokenizer")
TABLES = ("embedding.weight", "head.weight")


def inherit_settings(init: Path, given: Settings, typed: Collection[str] = ()) -> Settings:
    """`given`, with the network and tokenizer of `init`. `typed` names those that were chosen."""
    old, defaults = model_files.read_description(init).settings, Settings()
    for name in INHERITED:
        value, fixed = getattr(given, name), getattr(old, name)
        if value not in (fixed, "auto") and (name in typed or value != getattr(defaults, name)):
            raise InputError(
                f"the model in {init} has {option(name)} {fixed}, and not {value}; "
                f"with {option('init')}, leave it out"
            )
    return dataclasses.replace(given, **{name: getattr(old, name) for name in INHERITED})


def inherit_lexicon(init: Path, lexicon: Lexicon) -> Lexicon:
    """The old model's tokenizer and words. A new user dictionary adds to the old one."""
    old = model_files.read_description(init)
    if old.record and not old.record.finished:
        warnings.warn(f"the model in {init} is from an unfinished run", stacklevel=2)
    tokenizer = old.vocabulary.tokenizer(old.settings.tokenizer)
    marks = tokenizer.whole_marks, tokenizer.drops_sentence_marks
    if lexicon.user_dict:
        earlier = tokenizer.user_dict if isinstance(tokenizer, Jieba) else ()
        entries = tuple(dict(earlier + lexicon.user_dict).items())
        tokenizer = make_tokenizer(tokenizer.name, *marks, entries)
    return dataclasses.replace(
        lexicon, tokenizer=tokenizer, earlier=old.vocabulary, marks=all(marks)
    )


@torch.no_grad()
def inherited_weights(init: Path, vocabulary: Vocabulary) -> Arrays:
    """The old model's parameters in the order of `vocabulary`, with a bias for log p itself.

    The old model read a new word as `<unk>`. So the word starts with the rows of `<unk>`, and
    with a share of its probability, which leaves Z as it was in every context.
    """
    description = model_files.read_description(init)
    network, old = load_network(init, description), description.vocabulary
    weights = {name: value.numpy() for name, value in network.named_parameters()}
    bias = weights["head.bias"] + _missing_log_q(network).numpy() - float(network.log_z_mean)
    rows, counts = old.encode(vocabulary.tokens), np.maximum(vocabulary.counts, 0.5)
    shares, is_new = np.ones(len(rows)), rows == old.unknown_id
    shares[is_new] = counts[is_new] / counts[is_new].sum()
    # Words that a list or a cap has dropped now count as `<unk>`.
    old_counts, new_ids = np.maximum(old.counts, 0.5), vocabulary.encode(old.tokens)
    lost = old_counts[new_ids == vocabulary.unknown_id].sum() / old_counts[old.unknown_id]
    shares[vocabulary.unknown_id] += lost - 1
    tables = {name: weights[name][rows] for name in TABLES if name in weights}
    return weights | tables | {"head.bias": bias[rows] + np.log(shares, dtype=np.float32)}


@torch.no_grad()
def start_from(network: Network, weights: Arrays) -> None:
    """Set the parameters to `inherited_weights`."""
    for name, parameter in network.named_parameters():
        parameter.copy_(torch.from_numpy(weights[name]))
    assert network.head.bias is not None
    network.head.bias.sub_(_missing_log_q(network))


def _missing_log_q(network: Network) -> torch.Tensor:
    """Negative sampling learns log p − log Q, so its bias holds only under its own noise."""
    head = network.head
    assert head.sampler is not None
    log_q = head.sampler.log_q(torch.arange(head.num_classes, device=network.device))
    return head.loss.correction(log_q).float() * head.loss.omits_log_q
