"""`tf_compat` against results recorded from TensorFlow 2.22, and against known distributions."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import assert_near
from table_layouts import VOCAB_FILES

from fewmax import tf_compat as tf

CASES = json.loads((Path(__file__).parents[1] / "samples/tensorflow.json").read_text())["cases"]
each_case = pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
ONE = torch.tensor([[1]])


def sampler_of(case, labels):
    sizes = (case["num_true"], case["num_sampled"], case["unique"], case["num_classes"])
    options = {name: case[name] for name in ("unigrams", "distortion")}
    sample = getattr(tf, case["sampler"] + "_candidate_sampler")
    return sample(labels, *sizes, **(options if case["sampler"] == "fixed_unigram" else {}))


@each_case
@pytest.mark.parametrize("sparse", [False, True])
def test_losses_and_gradients_are_tensorflows(case, sparse):
    leaves = {
        name: torch.tensor(case[name]).requires_grad_() for name in case["grad_of_summed_loss"]
    }
    names = ("num_sampled", "num_classes", "num_true", "remove_accidental_hits")
    value = getattr(tf, case["function"])(
        labels=torch.tensor(case["labels"]),
        sampled_values=[torch.tensor(part) for part in case["sampled_values"]],
        sparse=sparse,
        **leaves,
        **{name: case[name] for name in names},
    )
    value.sum().backward()
    assert leaves["weights"].grad.is_sparse == sparse
    actual = {"loss": value, **{name: leaf.grad.to_dense() for name, leaf in leaves.items()}}
    for name, expected in {"loss": case["loss"], **case["grad_of_summed_loss"]}.items():
        torch.testing.assert_close(actual[name], torch.tensor(expected), rtol=0, atol=1e-4)


@each_case
def test_expected_counts_and_hits_are_tensorflows(case, monkeypatch):
    """The recorded draw is played back, after as many repeats as its counts imply."""
    ids, *expected = case["sampled_values"]
    labels, errors = torch.tensor(case["labels"]), []
    for repeats in range(100 if case["unique"] else 1):
        played = np.array([ids[0]] * repeats + ids)
        for kind in ("Uniform", "LogUniform", "Fixed"):
            monkeypatch.setattr(
                f"fewmax.tf_compat.distributions.{kind}.draw", lambda *_, p=played: p
            )
        drawn, *counts = sampler_of(case, labels)
        assert drawn.tolist() == ids
        pairs = zip(counts, expected, strict=True)
        errors.append(
            max(float((ours - torch.tensor(theirs)).abs().max()) for ours, theirs in pairs)
        )
        if errors[-1] < 1e-5:
            break
    assert errors[-1] < 1e-5
    examples, positions, weights = tf.compute_accidental_hits(labels, drawn, case["num_true"])
    assert (
        len({(int(n), ids[j]) for n, j in zip(examples, positions, strict=True)})
        == case["accidental_hits"]
    )
    assert (weights < -3e38).all()


@pytest.mark.parametrize(
    ("name", "options", "weights"),
    [
        ("uniform", {}, [1] * 4),
        ("log_uniform", {}, [math.log((w + 2) / (w + 1)) for w in range(4)]),
        (
            "fixed_unigram",
            {"unigrams": [9, 0, 4], "distortion": 0.5, "num_reserved_ids": 1},
            [0, 3, 0, 2],
        ),
        ("fixed_unigram", {"unigrams": torch.arange(8), "num_shards": 2, "shard": 1}, [1, 3, 5, 7]),
    ],
)
def test_draws_follow_the_stated_distribution(name, options, weights):
    sample, expected = (
        getattr(tf, name + "_candidate_sampler"),
        torch.tensor(weights) / sum(weights),
    )
    ids, true_counts, _ = sample(torch.arange(4)[None], 4, 40_000, False, 4, **options)
    assert_near(ids.bincount(minlength=4) / 40_000, expected, 0.01)
    assert_near(true_counts[0] / 40_000, expected)
    assert len(set(sample(ONE, 1, 2, True, 4, **options).sampled_candidates.tolist())) == 2


def test_the_learned_sampler_counts_after_it_draws():
    size, seen = 5000, torch.tensor([[0, 4999, 4999, 4100]]).repeat(1250, 1)
    first, second = (
        tf.learned_unigram_candidate_sampler(seen, 4, 20_000, False, size, name="counts")
        for _ in range(2)
    )
    assert_near(first.true_expected_count, torch.full(seen.shape, 4.0))
    assert_near(second.true_expected_count[0], 2 * torch.tensor([1251, 2501, 2501, 1251]))
    assert_near(second.sampled_candidates.bincount()[seen[0]], second.true_expected_count[0], 0.04)
    other = tf.learned_unigram_candidate_sampler(seen, 4, 20_000, False, size, name="another")
    assert_near(other.true_expected_count, first.true_expected_count)


def test_a_vocabulary_file_gives_its_last_column(tmp_path):
    (path := tmp_path / "vocabulary.csv").write_bytes(
        'the,6\r\n",",3\r\n\r\ncafé,1'.encode("utf-8-sig")
    )
    options = {"vocab_file": str(path), "num_reserved_ids": 1}
    values = tf.fixed_unigram_candidate_sampler(torch.arange(4)[None], 4, 10, False, 4, **options)
    assert_near(values.true_expected_count, torch.tensor([[0, 6, 3, 1]]))
    (path := tmp_path / "titled.csv").write_text("word,count\nthe,6\n")
    with pytest.raises(ValueError, match=r"titled.csv, line 1: .* must be a weight"):
        tf.fixed_unigram_candidate_sampler(ONE, 1, 1, False, 2, vocab_file=path)


@pytest.mark.parametrize("content", VOCAB_FILES)
def test_a_vocab_file_as_other_programs_write_it(tmp_path, content):
    (path := tmp_path / "vocab").write_text(content)
    values = tf.fixed_unigram_candidate_sampler(torch.arange(3)[None], 3, 1, False, 3, path)
    assert_near(values.true_expected_count, torch.tensor([[1200, 2.5, 1]]) / 1203.5)


@pytest.mark.parametrize("content", ['"the","1,200"\n"of","9"\n', "the;1.200\nof;9\n"])
def test_a_mark_that_may_part_thousands_is_refused(tmp_path, content):
    (path := tmp_path / "vocab").write_text(content)
    with pytest.raises(ValueError, match=r"line 1: .* between thousands"):
        tf.fixed_unigram_candidate_sampler(ONE, 1, 1, False, 2, path)


def test_seeds_give_a_sequence_and_never_the_same_draw_twice():
    def draw(seed=None):
        return tf.uniform_candidate_sampler(ONE, 1, 5, True, 10**9, seed)[0].tolist()

    assert draw(7) != draw(7)
    torch.manual_seed(1)
    first = draw()
    torch.manual_seed(1)
    assert draw() == first != draw()


@pytest.mark.parametrize("shards", [1, 2])
def test_with_all_candidates_it_is_the_full_softmax(shards):
    weights, biases, inputs = torch.randn(6, 3), torch.randn(6), torch.randn(4, 3)
    labels = torch.tensor([[0, 1], [5, 2], [3, 4], [1, 3]])
    values = tf.all_candidate_sampler(labels, 2, 6, True)
    value = tf.sampled_softmax_loss(weights.chunk(shards), biases, labels, inputs, 6, 6, 2, values)
    assert_near(value, -(inputs @ weights.T + biases).log_softmax(1).gather(1, labels).mean(1))


@pytest.mark.parametrize("loss", [tf.nce_loss, tf.sampled_softmax_loss])
def test_every_copy_of_a_hit_goes_and_a_count_of_zero_is_finite(loss):
    tables, inputs, labels = (
        (torch.zeros(5, 2), torch.zeros(5)),
        torch.ones(1, 2),
        torch.tensor([[3]]),
    )
    values = (torch.tensor([3, 3, 3]), torch.ones(1, 1), torch.ones(3))
    value = loss(*tables, labels, inputs, 3, 5, 1, values, remove_accidental_hits=True)
    assert float(value) == pytest.approx(math.log(2) if loss is tf.nce_loss else 0)
    assert loss(*tables, labels, inputs, 3, 5, 1, (values[0], 0 * values[1], values[2])).isfinite()
    assert loss(*tables, labels.float(), inputs, 3, 5).shape == (1,)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((ONE, 1, 2, True, 3), {"unigrams": [1, 0, 0]}, "only 1 can be drawn"),
        ((ONE, 1, 2, True, 2), {"unigrams": [1, 1e-30]}, "gave only 1 of 2 unique"),
        ((ONE, 1, 2, False, 10), {"unigrams": [1, 2, 3]}, "range_max is 10, but .* number 3"),
        ((ONE, 1, 2, False, 2), {"unigrams": [1, -2]}, "weight 1 is -2.0"),
        ((ONE, 1, 2, False, 2), {}, "either vocab_file, or unigrams"),
        ((ONE, 1, 2, False, 1), {"unigrams": [1]}, "true class 1 is out of range"),
        ((ONE[0], 1, 2, False, 2), {"unigrams": [1, 1]}, r"expected \(batch, num_true = 1\)"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        tf.fixed_unigram_candidate_sampler(*arguments, **options)
