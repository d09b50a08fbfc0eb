"""The Triton word2vec kernel against float64, and training through it."""

import dataclasses

import numpy as np
import pytest
import torch
import toy_topics
from reference_vectors import gradients
from scipy.special import expit

from fewmax import InputError, vectors
from fewmax._kernels.cpu.aligned import padded
from fewmax.vectors import Epoch, Settings, Start
from fewmax.vectors.training.corpus import load_corpus
from fewmax.vectors.training.gpu.device import choose_gpu
from fewmax.vectors.training.schedule import Schedule

pytestmark = pytest.mark.commands

SIZE, NOISE_WORD = 12, 3
SMALL = Settings(dim=16, epochs=2, subsample=0, learning_rate=0.05)


@pytest.fixture
def name(device):
    """Any name but a plain "cpu" is tried as a GPU."""
    return f"{device.type}:0"


def trainer_of(lines, device, settings, programs=None):
    from fewmax.vectors.training.gpu.trainer import GpuTrainer

    trainer = GpuTrainer(load_corpus([], lines, settings, "utf-8"), settings, device)
    trainer.programs = programs or trainer.programs
    return trainer


@pytest.mark.parametrize("is_cbow", [False, True])
@pytest.mark.parametrize(
    ("dim", "window", "centres", "samples", "rounds", "has_offsets"),
    [(100, 5, 54, 5, 1, False), (1, 1, 62, 1, 1, True), (130, 40, 64, 13, 2, True)],
)
def test_a_pass_follows_the_float64_gradient(
    device, is_cbow, dim, window, centres, samples, rounds, has_offsets
):
    """The rate is too small to move any score, so changes show only where a table held zero."""
    from fewmax.vectors.training.gpu import word2vec

    random, length, rate = np.random.default_rng(dim), 150, 2.0**-50
    before = np.zeros((2, SIZE, padded(dim)), np.float32)
    before[:, :, :dim] = random.normal(0, dim**-0.25, (2, SIZE, dim))
    before *= random.random(before.shape) < 0.6
    words, reaches = random.integers(SIZE, size=length), random.integers(1, window + 1, length)
    lines = np.isin(np.arange(length), [1, 3, 4, 20]).cumsum()
    offsets = random.normal(0, 2, SIZE).astype(np.float32) if has_offsets else None
    paces = random.choice([1, 0.25], (2, SIZE))

    def upload(values, dtype=torch.float32):
        return None if values is None else torch.tensor(values, dtype=dtype, device=device)

    tables, tallies = upload(before), upload([0, 0], torch.float64)
    loads = upload(np.where(paces < 1, 1 / (rate * paces), 7))
    noise = upload([[0, NOISE_WORD]] * SIZE, torch.int64)
    model = word2vec.Model(*tables, *loads, upload(offsets), noise)
    text = word2vec.Text(*(upload(each, torch.int32) for each in (words, lines, reaches)))
    plan = word2vec.Plan(
        tiles=3,
        centres=centres,
        margin=window,
        samples=float(samples),
        first_rate=rate,
        last_rate=rate,
        first_tile=1,
        stride=2,
        rounds=rounds,
        first_draw=2**31 - 1,
    )
    word2vec.train_tiles(model, text, plan, tallies, is_cbow, programs=2)

    options = (np.eye(SIZE)[NOISE_WORD], samples, is_cbow, offsets)
    expected = gradients(*before.astype(float), words, lines, reaches, *options)
    assert tallies.tolist() == [pytest.approx(expected.loss, rel=1e-3), expected.examples]
    changes = (-tables.cpu().numpy() / rate / paces[:, :, None])[before == 0]
    assert changes == pytest.approx(expected.tables[before == 0], abs=2e-3 * abs(changes).max())


@pytest.mark.parametrize(("model", "samples"), [("skipgram", 7), ("cbow", 1)])
def test_targets_and_negatives_come_as_often_as_they_should(device, model, samples, monkeypatch):
    """With equal inputs and no outputs, an output's gradient is half its draws less its uses."""
    monkeypatch.setattr("fewmax.vectors.training.gpu.trainer.SEGMENT_IDS", 600)
    counts = np.array([800, 300, 80, 20])
    lines = [[word, word] for word, count in enumerate(counts) for _ in range(count // 2)]
    settings = Settings(model=model, samples=samples, dim=1, subsample=0)
    trainer = trainer_of(lines, device, settings)
    trainer.tables()[0][:, 0] = 1
    trainer.prepare()
    *_, tally = trainer.epoch(Schedule(key=7, first_rate=2.0**-40, last_rate=2.0**-40))
    assert (tally.done, tally.examples) == (1, 1200)
    draws = counts - 2.0**41 * trainer.tables()[1][:, 0]
    noise = counts**0.75 / (counts**0.75).sum()
    assert draws / (1200 * samples) == pytest.approx(noise, abs=0.01)


def test_subsampling_and_windows_give_the_expected_examples(device):
    settings = Settings(dim=1, subsample=0.05, window=20, samples=1)
    trainer = trainer_of([["a"] * 4] * 1500, device, settings)
    trainer.prepare()
    *_, tally = trainer.epoch(Schedule(key=1))
    both_kept = (0.05**0.5 + 0.05) ** 2
    assert tally.examples == pytest.approx(1500 * 12 * both_kept, rel=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"model": "cbow", "loss": "nce"}], ids=str)
def test_training_learns_and_a_cpu_resumes_it(name, tmp_path, options):
    settings, events = dataclasses.replace(SMALL, epochs=3, **options), []
    lines, out = list(toy_topics.lines(250)), tmp_path / "out"

    def report(event):
        events.append(event)
        if isinstance(event, Epoch) and event.epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vectors.train(lines, out, settings=settings, device=name, report=report)
    assert [event.device for event in events if isinstance(event, Start)] == [name]
    assert toy_topics.knows_the_topics(vectors.load(f"{out}.checkpoint"))
    assert toy_topics.knows_the_topics(vectors.train(lines, out, settings=settings, resume=True))


@pytest.mark.parametrize("model", ["skipgram", "cbow"])
def test_subwords_learn_and_miss_no_example(name, model, monkeypatch):
    monkeypatch.setattr("fewmax.vectors.training.sweeps.MIN_SWEEPS", 4)
    settings, events = dataclasses.replace(SMALL, model=model, window=1, ngrams="3-4"), []
    lines = [[f"{stem}{n % 2}", f"{stem}{n % 3}"] for n in range(150) for stem in ("cat", "dog")]
    trained = vectors.train(lines, settings=settings, device=name, report=events.append)
    first, last = (event for event in events if isinstance(event, Epoch))
    assert (first.examples, last.examples) == (600, 600)
    assert last.loss < 0.8 * first.loss
    assert {word for word, _ in trained.near("cats", top=3)} == {"cat0", "cat1", "cat2"}


def test_subwords_trained_on_end_as_on_a_cpu(name, monkeypatch):
    """At this rate only the shrinkage moves a row: a new one, and none of the old."""
    monkeypatch.setattr("fewmax.vectors.training.sweeps.MIN_SWEEPS", 1)
    settings = dataclasses.replace(SMALL, dim=5, min_count=1, ngrams="3-4", buckets=999)
    old = vectors.train([["cat", "cats"], ["dog", "dogs"]] * 99, settings=settings)
    still = dataclasses.replace(settings, epochs=1, learning_rate=1e-9)
    for init in (None, old):
        ours, cpus = (
            vectors.train([["cat", "dog", "cow"]], settings=still, init=init, device=each).matrix
            for each in (name, "cpu")
        )
        assert ours == pytest.approx(cpus, abs=1e-6)
    assert ours[:4] == pytest.approx(old.matrix, abs=1e-6)


def test_a_kernel_with_wrong_answers_is_never_trained_with(name, monkeypatch):
    monkeypatch.setattr(
        "fewmax.vectors.training.gpu.word2vec.train_tiles", lambda *_, **options: None
    )
    with pytest.raises(InputError, match=r"wrong answer.*`device='cpu'`"):
        choose_gpu(name, SMALL)
    with pytest.warns(RuntimeWarning, match="training on the CPU.*wrong answer"):
        assert choose_gpu("auto", SMALL) is None


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 5, 40])
def test_the_cap_on_rates_keeps_a_whole_card_of_stale_updates_stable(device, size):
    """Each turn adds up the gradients of 132 tiles at one point, unlike the interpreter."""
    lines = [[word, (word + 1) % size] * 10 for word in range(size)] + [[]] * 1000
    trainer = trainer_of(lines, device, dataclasses.replace(SMALL, min_count=1), programs=132)
    trainer.prepare()
    loads = [
        each.cpu().numpy()[:, None]
        for each in (trainer._model.input_loads, trainer._model.output_loads)
    ]
    ring = np.roll(np.eye(size), 1, axis=0)
    joint, noise = (ring + ring.T) / (2 * size), 5 / size**2

    def last_loss(input_rates, output_rates):
        inputs = np.random.default_rng(0).uniform(-0.2, 0.2, (size, 16))
        outputs, examples = np.zeros_like(inputs), 132 * 54 * 6
        for _ in range(500):
            scores = inputs @ outputs.T
            grads = examples * (joint * expit(-scores) - noise * expit(scores))
            inputs, outputs = (
                inputs + input_rates * (grads @ outputs),
                outputs + output_rates * (grads.T @ inputs),
            )
        return (joint * np.logaddexp(0, -scores) + noise * np.logaddexp(0, scores)).sum()

    share = joint.max() / (joint.max() + noise)
    best = -np.log(share) - noise / joint.max() * np.log1p(-share)
    assert last_loss(*(np.minimum(0.025, 1 / load) for load in loads)) < 1.05 * best
    with np.errstate(all="ignore"):
        assert not last_loss(0.025, 0.025) < 10 * best


@pytest.mark.card
@pytest.mark.parametrize("model", ["skipgram", "cbow"])
@pytest.mark.parametrize("words", [2, 10, 48])
def test_few_distinct_words_train_as_on_a_cpu(name, model, words):
    random = np.random.default_rng(0)
    lines = random.integers(words // 2, size=(150_000, 20)) * 2 + np.arange(150_000)[:, None] % 2
    losses = {}
    for device in (name, "cpu"):
        events, settings = [], Settings(model=model, subsample=0)
        vectors.train(lines.tolist(), settings=settings, device=device, report=events.append)
        losses[device] = events[-1].loss
    assert losses[name] == pytest.approx(losses["cpu"], rel=0.03)
