"""Every public call and command at two sizes, beside the plain PyTorch way or the usual peer.

    OMP_NUM_THREADS=1 python -m benchmarks.sweep [WORD ...]

A WORD chooses an area, or else the entries whose names hold it: `training exclude sparse`. Times
are CPU time. Commands run in this process, and `library/start_up.py` times the start of one.

An area is a generator. Given a size, it yields a name, the call, and the peer's call or None. What
is slow to make is cached: the first call pays for it, and the quickest call counts.
"""

import argparse
import contextlib
import copy
import io
import itertools
import math
import pickle
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fewmax
from benchmarks.common import describe_machine, print_table, spare_peers_page_faults
from fewmax import cli, functional, lm, losses, optim, samplers, tf_compat, vectors

Task = Callable[[], object]
Entries = Iterator[tuple[str, Task, Task | None]]

DIM, BATCH, NEGATIVES, PADDING = 80, 300, 1000, -100
MIN_SECONDS = 0.08  # of repeated calls, for each entry and size


class Data:
    """A batch with Zipf targets, and a linear layer whose predictions are far from uniform."""

    def __init__(self, size: int, count: int = BATCH) -> None:
        self.size, self.counts = size, 1e6 / torch.arange(1, size + 1)
        self.hidden = torch.randn(count, DIM, requires_grad=True)
        self.targets = self.counts.multinomial(4 * count, replacement=True).view(count, 4)
        self.target, self.seen = self.targets[:, 0].clone(), torch.randint(size, (count, 150))
        self.linear = nn.Linear(DIM, size)
        nn.init.normal_(self.linear.weight, std=0.25)

    def head(self, **options: Any) -> fewmax.Head:
        return fewmax.Head.from_linear(self.linear, **options)

    def unigram(self, count: int = NEGATIVES, **options: Any) -> samplers.Sampler:
        return samplers.Unigram(self.counts, count, **options)

    def logits(self, exclude: Tensor | None = None) -> Tensor:
        logits = self.linear(self.hidden)
        return logits if exclude is None else logits.scatter_(1, exclude, -1e9)

    def cross_entropy(self, exclude: Tensor | None = None, **options: Any) -> Tensor:
        return F.cross_entropy(self.logits(exclude), self.target, **options)

    def logistic(self) -> Tensor:
        labels = torch.zeros(len(self.hidden), self.size).scatter_(1, self.targets, 1)
        return F.binary_cross_entropy_with_logits(self.logits(), labels)

    def sampled_softmax(self, encode: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """By hand, on uniform negatives."""
        ids = torch.cat([self.target, torch.randint(self.size, (NEGATIVES,))])
        rows = encode(ids) if encode else F.embedding(ids, self.linear.weight, sparse=True)
        own, noise = rows.split([len(self.target), NEGATIVES])
        logits = torch.cat([(self.hidden * own).sum(1, keepdim=True), self.hidden @ noise.T], 1)
        return -logits.log_softmax(1)[:, 0].mean()

    def backward(self, loss: Callable[..., Tensor], *args: Any, **options: Any) -> Task:
        def task() -> None:
            self.linear.zero_grad()
            loss(*args, **options).sum().backward()

        return task


def training(size: int) -> Entries:
    """The loss and its gradients. The peer is the full softmax, with no option unless it has it."""
    data = Data(size)
    uneven = F.pad(data.seen, (0, 3850), value=PADDING)
    uneven[0] = torch.randperm(size)[:4000]
    heads: dict[str, dict[str, Any]] = {
        "default": {},
        "softcap": {"softcap": 30.0},
        "cosine": {"cosine": True},
        "angular_margin": {"cosine": True, "angular_margin": 0.3},
        "learned scale": {"scale": nn.Parameter(torch.tensor(1.0))},
        "label_smoothing": {"label_smoothing": 0.1},
        "Unigram": {"sampler": data.unigram()},
        "per_example": {"sampler": data.unigram(30, per_example=True)},
        "InBatch": {"sampler": samplers.InBatch(size)},
        "HardNegatives": {"sampler": samplers.HardNegatives(data.unigram())},
    }
    for name in ("SampledSoftmax", "ImportanceSampling", "NCE", "NegativeSampling"):
        heads[name] = {"loss": getattr(losses, name)()}
    for name in ("SampledLogistic", "BlackOut", "GBCE", "Softmax", "FullLogistic"):
        heads[name] = {"loss": getattr(losses, name)()}
    calls: dict[str, dict[str, Any]] = {
        "weights": {"weights": torch.rand(BATCH)},
        "include": {"include": data.seen[:, :10]},
        "exclude": {"exclude": data.seen},
        "exclude, 4,000 for one example": {"exclude": uneven},
        "exclude as CSR": {"exclude": (data.logits(data.seen) == -1e9).to_sparse_csr()},
        "several targets": {"target": data.targets},
        "target_weights": {"target": data.targets, "target_weights": torch.rand(BATCH, 4)},
    }
    peers = {
        "FullLogistic": data.logistic,
        "label_smoothing": partial(data.cross_entropy, label_smoothing=0.1),
    }
    for name, kind in itertools.product([*heads, *calls], ("dense", "sparse")):
        options = heads.get(name, {}) | {"sparse": kind == "sparse"}
        if not (kind == "sparse" and isinstance(options.get("loss"), losses.ExhaustiveLoss)):
            given = {"hidden": data.hidden, "target": data.target} | calls.get(name, {})
            peer = data.backward(peers.get(name, data.cross_entropy))
            yield f"{name}, {kind}", data.backward(data.head(**options), **given), peer
    full = data.backward(data.head(**heads["Softmax"]), data.hidden, data.target, exclude=data.seen)
    yield "Softmax, exclude", full, data.backward(data.cross_entropy, data.seen)


def exact(size: int, count: int = BATCH) -> Entries:
    data = Data(size, count)
    head, hidden, target, seen = data.head().eval(), data.hidden, data.target, data.seen
    weight, bias, allowed = data.linear.weight, data.linear.bias, torch.rand(size) < 0.5
    smoothed = partial(data.cross_entropy, label_smoothing=0.1)

    def in_eval(**options: Any) -> Task:
        return partial(data.head(**options).eval(), hidden, target)

    def rank(exclude: Tensor | None = None) -> Tensor:
        return ((logits := data.logits(exclude)) >= logits.gather(1, target[:, None])).sum(1)

    def topk(logits: Tensor) -> object:
        return logits.log_softmax(1).topk(10)

    peer = data.backward(data.cross_entropy)
    yield "nll, with gradients", data.backward(head.nll, hidden, target), peer
    entries = [
        ("eval mode", in_eval(), data.cross_entropy),
        ("eval mode, exclude", partial(in_eval(), exclude=seen), partial(data.cross_entropy, seen)),
        ("eval mode, label_smoothing", in_eval(label_smoothing=0.1), smoothed),
        ("eval mode, margin", in_eval(margin=0.2), data.cross_entropy),
        ("eval mode, SampledLogistic", in_eval(loss=losses.SampledLogistic()), data.logistic),
        ("nll", partial(head.nll, hidden, target), data.cross_entropy),
        ("log_partition", partial(head.log_partition, hidden), lambda: data.logits().logsumexp(1)),
        ("log_prob", partial(head.log_prob, hidden), lambda: data.logits().log_softmax(1)),
        (
            "score",
            partial(head.score, hidden, target),
            lambda: (hidden * weight[target]).sum(1) + bias[target],
        ),
        ("topk", partial(head.topk, hidden, 10), lambda: topk(data.logits())),
        (
            "topk, exclude",
            partial(head.topk, hidden, 10, exclude=seen),
            lambda: topk(data.logits(seen)),
        ),
        (
            "topk, allowed",
            partial(head.topk, hidden, 10, allowed=allowed),
            lambda: topk(data.logits().masked_fill_(~allowed, -math.inf)),
        ),
        ("rank", partial(head.rank, hidden, target), rank),
        ("rank, exclude", partial(head.rank, hidden, target, exclude=seen), partial(rank, seen)),
    ]
    for name, *tasks in entries:
        yield name, *map(torch.no_grad(), tasks)


def one_query(size: int) -> Entries:
    return exact(size, 1)


def batches(count: int) -> Entries:
    """The batch grows, and V is 5,000."""
    data = Data(5000, count)
    peer = data.backward(data.cross_entropy)
    for name, sampler in {"default": None, "Unigram": data.unigram()}.items():
        head = data.head(sampler=sampler, sparse=True)
        step = partial(data.backward, head, data.hidden, data.target)
        yield f"training, {name}", step(), peer
        yield f"training, {name}, exclude", step(exclude=data.seen), peer
    yield from exact(5000, count)


def sampling(size: int) -> Entries:
    """The peers draw with replacement, and give no Q."""
    data = Data(size)
    uniform, by_counts = partial(torch.randint, size), data.counts.multinomial
    shared = partial(by_counts, NEGATIVES, True)

    def mixed() -> samplers.Sampler:
        return samplers.Mixed(samplers.InBatch(size), samplers.Uniform(size, NEGATIVES))

    for name, make, peer in [
        ("Uniform", partial(samplers.Uniform, size, NEGATIVES), partial(uniform, (NEGATIVES,))),
        ("LogUniform", partial(samplers.LogUniform, size, NEGATIVES), shared),
        ("Unigram", data.unigram, shared),
        ("Unigram, independent", partial(data.unigram, draw="independent"), shared),
        (
            "Unigram, per_example",
            partial(data.unigram, 30, per_example=True),
            partial(by_counts, 30 * BATCH, True),
        ),
        ("Online", partial(samplers.Online, size, NEGATIVES), shared),
        ("InBatch", partial(samplers.InBatch, size), None),
        ("Mixed", mixed, None),
    ]:
        yield f"{name}, built and drawn once", lambda make=make: make()(data.target), None
        yield f"{name}, a draw", partial(make(), data.target), peer

    def first_step() -> None:
        data.head(sampler=samplers.HardNegatives(data.unigram()))(data.hidden, data.target)

    yield "HardNegatives, built and drawn once", first_step, None


def optimizers(size: int) -> Entries:
    def table(is_sparse: bool) -> list[nn.Parameter]:
        embedding = nn.Embedding(size, DIM, sparse=is_sparse)
        embedding(torch.randint(size, (3000,))).sum().backward()
        return [embedding.weight]

    sparse, dense = table(True), table(False)
    adam, dense_adam = torch.optim.SparseAdam(sparse), torch.optim.AdamW(dense, fused=True)
    own = optim.AdamW(sparse)
    yield "AdamW, sparse", own.step, adam.step
    yield "AdamW, dense", optim.AdamW(dense).step, torch.optim.AdamW(dense).step
    yield "AdamW, dense and fused", optim.AdamW(dense, fused=True).step, dense_adam.step
    yield "RowAdam, sparse", optim.RowAdam(sparse).step, adam.step
    yield "RowAdam, dense", optim.RowAdam(dense).step, dense_adam.step
    yield "RowAdagrad, sparse", optim.RowAdagrad(sparse).step, torch.optim.Adagrad(sparse).step
    yield "RowAdagrad, dense", optim.RowAdagrad(dense).step, torch.optim.Adagrad(dense).step
    clip = partial(nn.utils.clip_grad_norm_, dense, 1.0)
    yield "clip_grad_norm_, sparse", partial(optim.clip_grad_norm_, table(True), 1.0), clip
    yield "clip_grad_norm_, dense", partial(optim.clip_grad_norm_, dense, 1.0), clip

    def copy_state(optimizer: torch.optim.Optimizer) -> None:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    own.step(), adam.step()
    yield "state_dict, copied and loaded", partial(copy_state, own), partial(copy_state, adam)


def tables(size: int) -> Entries:
    """A head's life, beside that of an `nn.Linear`."""
    data = Data(size)
    head, linear, classes = fewmax.Head(DIM, size), data.linear, itertools.count()
    counted = fewmax.Head(DIM, size, sampler=data.unigram())
    embedding, tensors = nn.Embedding(size, DIM), linear.state_dict()

    def clone() -> object:
        return [tensor.clone() for tensor in tensors.values()]

    def save_plain() -> None:
        safetensors.torch.save_file(tensors, f"plain{size}")

    def load_plain() -> object:
        return [part.clone() for part in safetensors.torch.load_file(f"plain{size}").values()]

    def loading(module: nn.Module) -> Task:
        return partial(module.load_state_dict, copy.deepcopy(module.state_dict()))

    yield "Head", partial(fewmax.Head, DIM, size), partial(nn.Linear, DIM, size)
    yield "reset_parameters", head.reset_parameters, linear.reset_parameters
    yield "from_linear", data.head, None
    yield "from_embedding", partial(fewmax.Head.from_embedding, embedding), None
    yield "export", head.export, clone
    yield "state_dict", head.state_dict, linear.state_dict
    for name, layer in {"default": head, "Unigram": counted}.items():
        yield f"load_state_dict, {name}", loading(layer), loading(linear)
        yield f"deepcopy, {name}", partial(copy.deepcopy, layer), partial(copy.deepcopy, linear)
    yield "pickle", partial(pickle.dumps, head), partial(pickle.dumps, linear)
    head.save(f"head{size}"), save_plain()
    yield "save", partial(head.save, f"head{size}"), save_plain
    yield "load", partial(fewmax.Head.load, f"head{size}"), load_plain
    for name, layer in {"default": head, "Unigram": counted}.items():
        yield f"retire_, {name}", lambda layer=layer: layer.retire_([next(classes)]), None
        yield f"retire_, restore_, {name}", lambda it=layer: it.retire_([0]).restore_([0]), None
        yield f"resize_, {name}", lambda it=layer: it.resize_(it.num_classes + 1), clone
    grow = partial(fewmax.resize_embedding_, embedding)
    yield "resize_embedding_", lambda: grow(embedding.num_embeddings + 1), clone


def other_losses(size: int) -> Entries:
    """With their gradients. The peer is a sampled softmax by hand, with no correction."""
    data = Data(size)
    hidden, target, weight, bias = data.hidden, data.target, data.linear.weight, data.linear.bias
    uniform, by_hand = samplers.Uniform(size, NEGATIVES), data.backward(data.sampled_softmax)
    encode = nn.Sequential(nn.Embedding(size, 32).requires_grad_(False), nn.Linear(32, DIM))

    def sampled_loss() -> Tensor:
        options = {"loss": losses.SampledSoftmax(), "bias": bias, "sparse": True}
        return functional.sampled_loss(hidden, weight, target, uniform(target), **options)

    def two_tower_loss() -> Tensor:
        drawn = uniform(target)
        ids = torch.cat([target, drawn.ids]).unique()
        options = {"loss": losses.SampledSoftmax(), "ids": ids}
        return functional.two_tower_loss(hidden, encode(ids), target, drawn, **options)

    def cosines(ids: Tensor) -> Tensor:
        return 10 * F.normalize(encode(ids))

    towers = fewmax.TwoTowerHead(DIM, size, encode, sampler=uniform)
    towers_by_hand = data.backward(data.sampled_softmax, cosines)
    every_row = torch.no_grad()(partial(cosines, torch.arange(size)))
    yield "functional.sampled_loss", data.backward(sampled_loss), by_hand
    yield "functional.two_tower_loss", data.backward(two_tower_loss), towers_by_hand
    yield "TwoTowerHead", data.backward(towers, hidden, target), towers_by_hand
    yield "TwoTowerHead.to_head", towers.to_head, every_row
    exactly = torch.no_grad()(lambda: F.cross_entropy(F.normalize(hidden) @ every_row().T, target))
    yield "TwoTowerHead, eval mode", torch.no_grad()(lambda: towers.eval()(hidden, target)), exactly
    labels = target[:, None]
    for loss in (tf_compat.sampled_softmax_loss, tf_compat.nce_loss):
        task = data.backward(loss, weight, bias, labels, hidden, NEGATIVES, size, sparse=True)
        yield f"tf_compat.{loss.__name__}", task, by_hand
    unique = partial(data.counts.multinomial, NEGATIVES)
    for name in ("uniform", "log_uniform", "learned_unigram", "fixed_unigram"):
        sampler = getattr(tf_compat, f"{name}_candidate_sampler")
        options = {"unigrams": data.counts.tolist()} if name == "fixed_unigram" else {}
        task = partial(sampler, labels, 1, NEGATIVES, True, size, **options)
        yield f"tf_compat.{sampler.__name__}", task, unique
    drawn = unique()
    hits = partial(tf_compat.compute_accidental_hits, labels, drawn, 1)
    yield "tf_compat.compute_accidental_hits", hits, lambda: (labels == drawn).nonzero()
    for name, sampler in {"default": None, "Unigram": data.unigram()}.items():
        head = data.head(sampler=sampler, sparse=True)
        yield f"diagnose, {name}", partial(fewmax.diagnose, head, hidden, target), None


def index(size: int) -> Entries:
    """The rows lie in clusters, as a trained table's do. The peer of a search is the exact one."""
    centres, head = torch.randn(size // 100, DIM), fewmax.Head(DIM, size)
    head.weight.data = 0.2 * (centres.repeat(100, 1) + 0.5 * torch.randn(size, DIM))
    queries, seen = 5 * head.weight.detach()[:BATCH], torch.randint(size, (BATCH, 150))
    built = cache(partial(head.index, queries))
    saved = cache(lambda: built().save(f"index{size}"))
    yield "build", partial(head.index, queries), None
    for name, hidden, options in [
        ("topk of one query", queries[:1], {}),
        ("topk", queries, {}),
        ("topk, exclude", queries, {"exclude": seen}),
        ("topk, allowed", queries, {"allowed": torch.rand(size) < 0.5}),
    ]:
        search = partial(lambda *args, **named: built().topk(*args, **named), hidden, 10, **options)
        yield name, search, partial(head.topk, hidden, 10, **options)
    yield "measure_recall", lambda: built().measure_recall(queries), None
    yield "save", lambda: built().save(f"index{size}"), None
    yield "load", lambda: saved() or fewmax.Index.load(f"index{size}", head), None
    yield "update", lambda: built().update(), None


def hugging_face(size: int) -> Entries:
    @cache
    def model() -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        shape = {"hidden_size": DIM, "intermediate_size": 4 * DIM, "num_attention_heads": 4}
        return LlamaForCausalLM(LlamaConfig(vocab_size=size, num_hidden_layers=1, **shape))

    def step(make: Callable[[], nn.Module]) -> None:
        make().zero_grad()
        make()(input_ids=ids, labels=ids).loss.backward()

    ids = torch.randint(size, (4, BATCH // 4))
    yield "patch and unpatch", lambda: fewmax.hf.unpatch(fewmax.hf.patch(model())), None
    for name, options in {"default": {}, "num_samples": {"num_samples": NEGATIVES}}.items():
        patched = cache(lambda given=options: fewmax.hf.patch(copy.deepcopy(model()), **given))
        yield f"a step, {name}", partial(step, patched), partial(step, model)


def command(line: str, given: str = "") -> Task:
    """`given` names the file of its standard input."""

    def task() -> None:
        output, earlier = io.TextIOWrapper(io.BytesIO()), sys.stdin
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            sys.stdin = io.TextIOWrapper(io.BytesIO(Path(given).read_bytes() if given else b""))
            try:
                cli.app(line.split(), standalone_mode=False)
            finally:
                sys.stdin = earlier

    return task


def write_text(name: str, tokens: int, size: int) -> list[str]:
    """Lines of 20 words, by Zipf's law."""
    ids = (size ** np.random.default_rng(tokens).random((tokens // 20, 20))).astype(int)
    return write_lines(name, (" ".join(f"w{word}" for word in line) for line in ids.tolist()))


def write_lines(name: str, lines: Iterable[str]) -> list[str]:
    Path(name).write_text("\n".join(lines := list(lines)) + "\n")
    return lines


def language_models(tokens: int) -> Entries:
    """The text grows, and the model has 8,000 words. A peer is the exact way, by fewmax."""
    text, lists = f"text{tokens}", f"lists{tokens}"
    lines = write_text(text, tokens, 8000)
    write_lines(lists, (f"{n // 10}\t{n % 10}\t{-n % 10}\t{line}" for n, line in enumerate(lines)))
    words = [f"w{word}" for word in range(1, 8000)]
    write_lines("words", words), write_text("valid", 200, 8000)
    common = f"{text} --valid valid --vocab words --dim 64 --epochs 1 --overwrite --out"
    train = f"lm train {common}"
    model = cache(lambda: command(f"{train} model{tokens}")() or lm.load(f"model{tokens}"))

    def query(name: str, rest: str) -> Task:
        return lambda: model() and command(f"lm {name} model{tokens} {rest}")()

    def score(**options: bool) -> object:
        return list(model().score(lines, **options))

    def decode(**options: bool) -> None:
        state = model().start(10)
        for _ in range(tokens // 100):
            state = model().step(state, words[:10], **options)[1]

    yield "lm train", command(f"{train} out"), command(f"{train} out --loss softmax")
    for flags in ("--hard-negatives", "--model transformer", "--model log-bilinear"):
        yield f"lm train {flags}", command(f"{train} out {flags}"), None
    yield "lm compare", command(f"lm compare {common} two --loss nce --samples 64"), None
    yield "lm eval", query("eval", text), None
    exactly = query("score", f"{text} --exact")
    yield "lm score", query("score", text), exactly
    yield "lm score --self-normalized", query("score", f"{text} --self-normalized"), exactly
    yield "lm rescore", query("rescore", lists), query("rescore", f"{lists} --exact")
    yield "lm predict", query("predict", "w1"), None
    yield "lm generate", query("generate", f"--seed 1 --lines {tokens // 2000}"), None
    yield "load", lambda: model() and lm.load(f"model{tokens}"), None
    yield "save", lambda: model().save("saved", overwrite=True), None
    yield "evaluate", lambda: model().evaluate(text), None
    yield "score", score, partial(score, exact=True)
    yield "predict, after a long text", lambda: model().predict(" ".join(lines)), None
    yield "tokenize", lambda: model().tokenize(" ".join(lines)), None
    yield "step", decode, partial(decode, exact=True)


def vectors_training(tokens: int) -> Entries:
    """One epoch, beside gensim."""
    write_text(text := f"text{tokens}", tokens, 30_000)

    def gensim(kind: str, **options: Any) -> None:
        from gensim import models

        model = getattr(models, kind)(corpus_file=text, epochs=1, workers=1, **options)
        model.wv.save_word2vec_format("peer.bin", binary=True)

    train = f"vectors train {text} --epochs 1 --threads 1 --overwrite --out out.bin"
    yield "vectors train", command(train), partial(gensim, "Word2Vec", sg=1)
    cbow = command(f"{train} --model cbow")
    yield "vectors train --model cbow", cbow, partial(gensim, "Word2Vec")
    subwords = command(f"{train} --ngrams 3-6 --buckets 100000")
    yield "vectors train --ngrams", subwords, partial(gensim, "FastText", sg=1, bucket=100_000)


def vectors_queries(size: int) -> Entries:
    """Beside gensim's `KeyedVectors`. The peer of a command loads the file too."""
    from gensim.models import KeyedVectors

    words, matrix = [f"w{word}" for word in range(size)], torch.randn(size, DIM).numpy()
    own, peer, some = vectors.Vectors(words, matrix), KeyedVectors(DIM), words[:: size // 200]
    peer.add_vectors(words, matrix)
    for suffix in ("bin", "txt"):
        file, is_binary = f"{size}.{suffix}", suffix == "bin"
        save = partial(vectors.save, own, file, overwrite=True)
        yield f"save .{suffix}", save, partial(peer.save_word2vec_format, "peer", binary=is_binary)
        save()
        load = partial(KeyedVectors.load_word2vec_format, file, binary=is_binary)
        yield f"load .{suffix}", partial(vectors.load, file), load
    for name, args in {
        "__getitem__": [some],
        "similarity": some[:2],
        "most_similar": some[:1],
        "similar_by_vector": [matrix[0]],
        "doesnt_match": [some[:5]],
        "get_mean_vector": [some[:20]],
    }.items():
        yield name, partial(getattr(own, name), *args), partial(getattr(peer, name), *args)
    yield "analogy", partial(own.analogy, *some[:3]), partial(peer.most_similar, some[1:3], some[0])

    def each_near(model: Any) -> object:
        return [model.most_similar(word) for word in some]

    yield "most_similar_batch", partial(own.most_similar_batch, some), partial(each_near, peer)
    pairs = itertools.pairwise(some)
    write_lines("pairs", (f"{a}\t{b}\t{n % 9}" for n, (a, b) in enumerate(pairs)))
    write_lines("analogies", [": all", *(" ".join(some[n : n + 4]) for n in range(100))])
    write_lines("some", some)
    by_peer = partial(peer.evaluate_word_pairs, "pairs")
    yield "evaluate, pairs", partial(own.evaluate, "pairs"), by_peer
    by_peer = partial(peer.evaluate_word_analogies, "analogies")
    yield "evaluate, analogies", partial(own.evaluate, "analogies"), by_peer
    load = partial(KeyedVectors.load_word2vec_format, f"{size}.bin", binary=True)
    for name, rest, task in [
        ("near", "w1", lambda: load().most_similar("w1")),
        ("analogy", "w1 w2 w3", lambda: load().most_similar(["w2", "w3"], ["w1"])),
        ("similarity", "w1 w2", lambda: load().similarity("w1", "w2")),
        ("odd-one-out", "w1 w2 w3", lambda: load().doesnt_match(["w1", "w2", "w3"])),
        ("lookup", "", lambda: load()[some]),
        ("embed", "some", lambda: load()[some]),
        ("eval", "pairs", lambda: load().evaluate_word_pairs("pairs")),
    ]:
        yield f"vectors {name}", command(f"vectors {name} {size}.bin {rest}", "some"), task


# Each area, with what grows in it and the smaller size.
AREAS: list[tuple[Callable[[int], Entries], str, int]] = [
    (training, "V", 7000),
    (exact, "V", 7000),
    (one_query, "V", 30_000),
    (batches, "N", 400),
    (sampling, "V", 30_000),
    (optimizers, "V", 30_000),
    (tables, "V", 30_000),
    (other_losses, "V", 7000),
    (index, "V", 7000),
    (hugging_face, "V", 7000),
    (language_models, "tokens", 3000),
    (vectors_training, "tokens", 30_000),
    (vectors_queries, "V", 4000),
]


def least_seconds(tasks: list[Task]) -> list[float]:
    """Tasks take turns, so that a drifting machine slows them all alike."""
    times, spent = [math.inf] * len(tasks), 0.0
    for rounds in range(1, 200):
        for place, task in enumerate(tasks):
            start = time.process_time()
            task()
            times[place] = min(times[place], seconds := time.process_time() - start)
            spent += seconds * (rounds > 1)
        if spent > MIN_SECONDS:
            break
    return times


def rows(area: Callable[[int], Entries], size: int, words: list[str]) -> Iterator[list[str]]:
    for (name, *small), (_, *large) in zip(area(size), area(10 * size), strict=True):
        if all(word in name for word in words):
            first, second = (least_seconds(list(filter(None, tasks))) for tasks in (small, large))
            ratios = [f"{own / peer[0]:.2f}" if peer else "" for own, *peer in (first, second)]
            times = [f"{1000 * own:,.3f}" for own, *_ in (first, second)]
            yield [name, *times, f"{second[0] / first[0]:.1f}×", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words
    spare_peers_page_faults()
    torch.ones(1 << 28)  # grows the heap now, or the first peers would pay for it
    warnings.simplefilter("ignore")
    print(describe_machine(), end="\n\n")
    named = [entry for entry in AREAS if entry[0].__name__ in words]
    words = [word for word in words if all(word != area.__name__ for area, *_ in named)]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for area, unit, size in named or AREAS:
            torch.manual_seed(0)
            found = rows(area, size, words)
            sizes = [f"ms, {unit} = {count:,}" for count in (size, 10 * size)]
            header = [area.__name__, *sizes, "growth", "time over the peer's: small", "large"]
            if first := next(found, None):
                print_table(header, itertools.chain([first], found))


if __name__ == "__main__":
    main()
