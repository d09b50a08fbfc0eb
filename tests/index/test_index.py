"""The approximate index, against the head's exact answers."""

import copy
import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import assert_near
from safetensors.torch import load_file
from torch.nn import functional as F

import fewmax
from fewmax import Head, Index, InputError, losses, samplers
from fewmax._core.exact.filters import Filter
from fewmax.index import index as searching
from fewmax.index import shortlist
from fewmax.index.index import FILE

pytest.importorskip("faiss")
V, D = 2000, 12
SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(autouse=True)
def _small_tables_get_lists(monkeypatch):
    monkeypatch.setattr(searching, "MIN_CLASSES", 100)
    monkeypatch.setattr("fewmax.index.queries.MAX_QUERIES", 300)
    monkeypatch.setattr(searching, "CLASSES_PER_DEPTH", 4)
    monkeypatch.setattr("fewmax.index.lists.ALWAYS_SCORED", 8)
    monkeypatch.setattr(searching, "DEPTHS", (10, 20, 64))


def clustered_head(**options):
    """With its queries, which are longer than the rows and off their centre."""
    sampler = samplers.Unigram(torch.randperm(V) + 1.0, 9)
    head, centres = Head(D, V, sampler=sampler, sparse=True, **options), torch.randn(30, D)
    head.weight.data[:] = 0.3 * (centres[torch.randint(30, (V,))] + 0.5 * torch.randn(V, D))
    return head, centres[torch.randint(30, (200,))] + 0.5 * torch.randn(200, D) + 0.3


def recall(found, exact):
    return (found[:, :, None] == exact[:, None]).any(1).float().mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": losses.NegativeSampling(), "bias": False},
        {"loss": losses.GBCE()},
        {"loss": losses.NCE("context"), "dtype": torch.bfloat16},
        {"cosine": True, "scale": 8.0},
        {"softcap": 3.0},
    ],
    ids=str,
)
def test_it_finds_the_best_classes_and_gives_their_own_scores(options):
    head, hidden = clustered_head(**options)
    index = head.index()
    scores, ids = index.topk(hidden, 10)
    assert "lists" in repr(index)
    assert_near(scores, head.score(hidden, ids))
    assert (scores.diff() <= 0).all()
    assert (ids.sort().values.diff() > 0).all()
    assert index.measure_recall(hidden) == pytest.approx(recall(ids, head.topk(hidden, 10)[1]))
    assert min(index.recall, index.measure_recall(hidden)) > 0.93


def test_it_is_tuned_on_the_queries_that_it_is_given():
    head, hidden = clustered_head()
    low, high = (head.index(hidden, recall=each) for each in (0.5, 0.995))
    assert low.recall < 0.97 < high.recall
    assert low.measure_recall(hidden) == pytest.approx(low.recall, abs=0.05)


def head_with_huge_queries():
    """The queries are very long in a direction in which the rows hardly differ."""
    head, hidden = clustered_head(bias=False, loss=losses.Softmax())
    head.weight.data -= 0.99 * head.weight.data.mean(1, keepdim=True)
    return head, hidden + 30


def test_queries_unlike_the_stand_ins_are_answered_exactly(tmp_path):
    head, hidden = head_with_huge_queries()
    head.index().save(tmp_path / "index")
    index = Index.load(tmp_path / "index", head)
    hidden[::2] -= 30
    best = head.topk(hidden, 30)[1]
    for filters in ({}, {"exclude": best}, {"allowed": torch.rand(V) < 0.5}):
        with pytest.warns(UserWarning, match=r"head\.index\(queries\)"):
            ids = index.topk(hidden, 10, **filters)[1]
        exact = head.topk(hidden, 10, **filters)[1]
        assert ids[1::2].equal(exact[1::2])
        assert recall(ids[::2], exact[::2]) > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("growth", [1.1, 3], ids=["tuned again", "built again"])
def test_an_update_keeps_the_real_queries(growth, tmp_path):
    head, hidden = head_with_huge_queries()
    head.index(hidden).save(tmp_path / "index")
    index = Index.load(tmp_path / "index", head)
    head.weight.data *= growth
    assert "lists" in repr(index.update())
    assert recall(index.topk(hidden, 10)[1], head.topk(hidden, 10)[1]) > 0.93


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_class_far_from_all_others_is_found_when_it_is_the_best(name):
    head, hidden = clustered_head(loss=losses.Softmax())
    if name == "weight":
        head.weight.data[5] *= 8
    else:
        head.bias.data[5] += 15
    is_best = head.topk(hidden, 1)[1] == 5
    assert is_best.sum() > 20
    assert (head.index(hidden, recall=0.8).topk(hidden, 1)[1][is_best] == 5).all()


@pytest.mark.filterwarnings("error")
def test_a_zero_query_gets_the_classes_with_the_highest_bias():
    head, hidden = clustered_head(loss=losses.Softmax())
    head.bias.data.normal_(std=0.4)
    ids = head.index(hidden).topk(torch.zeros(D), 8)[1]
    assert ids.equal(head.bias.topk(8).indices)


@pytest.mark.filterwarnings("error")
def test_the_stand_ins_do_not_depend_on_a_columns_scale():
    head, hidden = clustered_head(loss=losses.Softmax())
    head.weight.data[:, 0] *= 30
    hidden[:, 0] /= 30
    assert head.index().measure_recall(hidden) > 0.93


def test_the_reported_recall_holds_for_new_queries_when_the_given_ones_are_few():
    dim, centres = 384, torch.randn(30, 384)
    head = Head(dim, V, loss=losses.Softmax())
    head.weight.data[:] = (centres[torch.randint(30, (V,))] + 3 * torch.randn(V, dim)) / dim
    hidden = centres[torch.randint(30, (400,))] + 3 * torch.randn(400, dim)
    index = head.index(hidden[:150], recall=0.8)
    assert index.measure_recall(hidden[150:]) == pytest.approx(index.recall, abs=0.05)


def test_filters_and_retired_classes():
    head, hidden = clustered_head()
    best = head.topk(hidden, 40)[1]
    index = head.retire_(best[:20, 0]).index()
    head.retire_(best[20:40, 0])
    for k, filters in [
        (10, {}),
        (100, {}),
        (10, {"exclude": F.pad(best, (0, 1), value=-100)}),
        (3, {"exclude": best[:, :2]}),
        (10, {"exclude": torch.zeros(200, V).scatter(1, best, 1).to_sparse_csr()}),
        (10, {"exclude": torch.arange(V // 2)[None]}),
        (10, {"allowed": torch.rand(V) < 0.5, "exclude": best[:, :3]}),
        (10, {"allowed": head.weight[:, 0] > 0}),
        (10, {"allowed": torch.arange(V) < 7}),
    ]:
        (scores, ids), exact = index.topk(hidden, k, **filters), head.topk(hidden, k, **filters)[1]
        assert recall(ids, exact) > 0.93
        assert torch.equal(scores == -math.inf, exact < 0)
        is_left = (head.topk(hidden, V, **filters)[1][:, None] == ids[..., None]).any(2)
        assert is_left.all()
    assert index.topk(hidden[0], 3)[1].shape == (3,)
    assert index.topk(hidden[:0].view(0, 2, D), 3)[1].shape == (0, 2, 3)
    for filters in ({}, {"exclude": best[0]}, {"allowed": torch.arange(V) < 7}):
        for search in (index, head):
            assert search.topk(hidden[0] * math.nan, 3, **filters)[0].isnan().all()


def test_any_copy_of_a_row_counts_as_a_hit():
    head, hidden = clustered_head(bias=False, loss=losses.Softmax())
    head.weight.data[:] = head.weight.data[: V // 25].repeat(25, 1)
    index, scores = head.index(hidden), hidden.double() @ head.weight.double().T
    found = scores.gather(1, index.topk(hidden, 10)[1])
    share = (found >= scores.topk(10).values[:, -1:] - 1e-9).double().mean()
    assert index.measure_recall(hidden) == pytest.approx(share)
    assert index.recall > 0.9


def test_classes_that_a_low_bias_masks_do_not_spoil_the_search():
    head, hidden = clustered_head()
    head.bias.data[::10] = -1e9
    index = head.index(hidden)
    assert "lists" in repr(index)
    assert recall(index.topk(hidden, 10)[1], head.topk(hidden, 10)[1]) > 0.93


def test_a_default_device_does_not_reach_the_index():
    head, hidden = clustered_head()
    expected = head.index(hidden).topk(hidden, 5)
    with torch.device("meta"):
        head.index()
        torch.testing.assert_close(head.index(hidden).update().topk(hidden, 5), expected)


FORKING = """
import multiprocessing, sys, faiss, torch, fewmax
from fewmax.index import index
index.MIN_CLASSES, index.DEPTHS = 100, (10,)
torch.set_num_threads(2), faiss.omp_set_num_threads(2)
head, hidden = fewmax.Head(8, 2000), torch.randn(200, 8)
best = (found := head.index(hidden)).topk(hidden, 5)[1]
search = lambda: sys.exit(not found.topk(hidden, 5)[1].equal(best))
worker = multiprocessing.get_context("fork").Process(target=search, daemon=True)
worker.start(), worker.join(60)
sys.exit(worker.exitcode != 0)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_worker_searches_the_index():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_one_query_gets_what_a_batch_does(ignore_index, monkeypatch):
    head, hidden = clustered_head(ignore_index=ignore_index)
    head.bias.data[0] = 9
    index, listed = head.index(hidden), head.topk(hidden, 5)[1][:, 1:]
    listed[::2, 1] = ignore_index
    scores, ids = index.topk(hidden, 10, exclude=listed)
    assert recall(ids, head.topk(hidden, 10, exclude=listed)[1]) > 0.93
    assert (ids == 0).any() == (ignore_index != 0)
    for place in range(20):
        one = index.topk(hidden[place].requires_grad_(), 10, exclude=listed[place])
        torch.testing.assert_close(one, (scores[place], ids[place]))
    assert index.topk(hidden[:1], 3, exclude=listed[:1, :0])[1].shape == (1, 3)
    for wrong in (-1, V):
        with pytest.raises(IndexError, match=f"excluded class {wrong} is out of range"):
            index.topk(hidden[0], 1, exclude=torch.tensor([5, wrong]))
    monkeypatch.setattr(searching, "MAX_GATHERED", 50_000)  # several runs of queries
    torch.testing.assert_close(index.topk(hidden, 10, exclude=listed), (scores, ids))


def test_a_shortlist_loses_its_gaps_and_repeats_and_what_lies_too_deep():
    ids = np.array([[7, -1, 3, 7, 9, 4, 8, 2]] * 2)
    scores = np.array([[2, 9, 5, 2, math.nan, 1, 3, 0]] * 2, np.float32)
    dropped, listed = ids == 8, Filter(lists=torch.tensor([[-1, 2], [3, 3]])).sorted_keys()
    best, classes, is_short = shortlist.best_of(scores, ids, 4, 3, dropped, listed)
    assert classes.tolist() == [[3, 7, 4], [7, 4, -1]]
    assert (best.tolist(), is_short) == ([[5, 2, 1], [2, 1, -math.inf]], True)


def step(head, optimizer_type):
    head(torch.randn(1, D), torch.tensor([5])).backward()
    optimizer_type(head.parameters()).step()


CHANGES = {
    "AdamW": lambda head: step(head, fewmax.optim.AdamW),
    "RowAdagrad": lambda head: step(head, fewmax.optim.RowAdagrad),
    "one bias": lambda head: head.bias.detach()[7].add_(1),
    "through .data": lambda head: head.weight.data.mul_(2),
    "scale": lambda head: setattr(head, "scale", 2.0),
    "sampler": lambda head: setattr(head, "sampler", samplers.Uniform(V, 9)),
    "resize": lambda head: head.resize_(V + 5),
    "restore": lambda head: head.restore_([3]),
}


def test_a_changed_head_is_noticed_and_an_equal_one_is_not(tmp_path):
    first, hidden = clustered_head(loss=losses.NegativeSampling())
    first.retire_([3]).index().save(tmp_path / "index")
    for change in CHANGES.values():
        index = Index.load(tmp_path / "index", head := copy.deepcopy(first))
        head.load_state_dict(first.state_dict())
        head.retire_([4])
        index.topk(hidden[0], 1)
        change(head)
        with pytest.raises(RuntimeError, match="no longer the one that was indexed"):
            index.topk(hidden[0], 1)
        with pytest.raises(InputError, match="another head"):
            Index.load(tmp_path / "index", head)


@pytest.mark.parametrize("change", CHANGES)
def test_an_update_follows_any_change(change, tmp_path):
    head, hidden = clustered_head(loss=losses.NegativeSampling())
    index = head.retire_([3]).index(hidden)
    CHANGES[change](head)
    assert index.update() is index
    index.save(tmp_path / "index")
    scores, ids = Index.load(tmp_path / "index", head).topk(hidden, 10)
    assert_near(scores, head.score(hidden, ids))
    assert recall(ids, head.topk(hidden, 10)[1]) > 0.93


def test_an_update_finds_new_restored_and_moved_classes_with_the_old_lists(monkeypatch):
    head, hidden = clustered_head()
    index = head.retire_([3]).index(hidden)
    monkeypatch.setattr("faiss.Kmeans", None)
    head.restore_([3]).resize_(V + 2)
    changed = torch.tensor([3, 8, V, V + 1])
    head.weight.data[changed] = 10 * F.normalize(torch.randn(4, D))
    queries = head.weight.data[changed] / 3
    assert head.topk(queries, 1)[1][:, 0].equal(changed)
    assert index.update().topk(queries, 1)[1][:, 0].equal(changed)
    head.weight.data[:V] = head.weight.data[:V].roll(1, 0)
    assert index.update(hidden).measure_recall(hidden) > 0.93


def test_an_update_that_fails_leaves_the_index_as_it_was():
    head, hidden = clustered_head()
    index, row = head.index(hidden), head.weight.data[8].clone()
    expected = index.topk(hidden, 3)
    head.weight.data[8] = math.nan
    with pytest.raises(ValueError, match="class 8 has NaN"):
        index.update()
    head.weight.data[8] = row
    torch.testing.assert_close(index.topk(hidden, 3), expected)


def test_an_exact_index_gets_lists_once_its_head_has_grown():
    head = Head(D, 50)
    index = head.index()
    head.resize_(V)
    assert "lists" in repr(index.update())


def sample_head():
    state = load_file(SAMPLES / "index-format-1" / "head.safetensors")
    head = Head(*reversed(state["weight"].shape), loss=losses.Softmax())
    head.load_state_dict(state)
    return head


@pytest.mark.parametrize("version", ["1", "2", "2-queries"])
def test_a_stored_index_opens_is_saved_as_it_was_and_is_updated(version, tmp_path):
    folder, head = SAMPLES / f"index-format-{version}", sample_head()
    expected = json.loads((folder / "expected.json").read_text())
    Index.load(folder / "index", head).save(tmp_path / "index")
    index, hidden = Index.load(tmp_path / "index", head), torch.tensor(expected["hidden"])
    assert repr(index) == expected["repr"]
    assert FILE.read(tmp_path / "index")[1].keys() == FILE.read(folder / "index")[1].keys()
    assert index.topk(hidden, 3)[1].tolist() == expected["indices"]
    assert [path.name for path in tmp_path.iterdir()] == ["index"]
    head.bias.data[7] = 50
    assert (index.update().topk(hidden, 1)[1] == 7).all()


def test_a_link_is_followed(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "index")
    (head := Head(D, 50)).index().save(link)
    assert link.is_symlink()
    assert "50 classes" in repr(Index.load(tmp_path / "index", head))


def test_faiss_visits_as_many_lists_as_each_call_asks_for():
    """Threads share an index, so the number cannot be a setting of the index."""
    found = Index.load(SAMPLES / "index-format-1" / "index", head := sample_head())._lists
    queries = torch.randn(5, head.in_features + 1).numpy()
    given = found.search(queries, 8, 30)
    found._index.nprobe = 8
    assert (given == found._index.search(queries @ found._map, 30)[1]).all()


def test_damaged_and_foreign_files_are_named(tmp_path):
    sample, path, head = SAMPLES / "index-format-1" / "index", tmp_path / "index", sample_head()
    good, (settings, arrays) = sample.read_bytes(), FILE.read(sample)

    def refused(message):
        with pytest.raises(InputError, match=message):
            Index.load(path, head)

    refused("no file")
    for content in (
        b"",
        good[:-9],
        good[:-1] + bytes([good[-1] ^ 1]),
        good.replace(b"levels", b"levers"),
    ):
        path.write_bytes(content)
        refused("is damaged")
    for name, wrong in {
        "members": arrays["members"] + 10**6,
        "codes": np.zeros(3, np.uint8),
        "query_map": arrays["query_map"] * np.nan,
        "queries": np.zeros((100, 1), np.float32),
    }.items():
        FILE.save(path, settings, arrays | {name: wrong})
        refused("is damaged")
    for level in ([10, 0, 88], [10, 10**9, 88], [10, 4, 10**12], [math.inf, 4, 88]):
        FILE.save(path, settings | {"levels": [level]}, arrays)
        refused("is damaged")
    path.write_bytes(sample.with_name("head.safetensors").read_bytes())
    refused("no index")
    dataclasses.replace(FILE, version=FILE.version + 1).save(path, settings, arrays)
    refused("upgrade fewmax")


@pytest.mark.filterwarnings("ignore:queries unlike")
def test_a_small_or_constant_table_is_served(tmp_path):
    head, hidden = Head(D, 50), torch.randn(3, D)
    assert torch.equal(head.index().topk(hidden, 50)[1], head.topk(hidden, 50)[1])
    head = Head(D, 300)
    head.weight.data.zero_()
    head.index().save(tmp_path / "index")
    scores, ids = Index.load(tmp_path / "index", head).topk(hidden, 5)
    assert_near(scores, head.score(hidden, ids))


def test_mistakes_are_named(monkeypatch):
    head, hidden = clustered_head()
    with pytest.raises(ValueError, match="100 finite queries"):
        head.index(hidden[:5])
    with pytest.raises(ValueError, match="between 0 and 1"):
        head.index(recall=95)
    head.weight.data[8, 0] = math.nan
    with pytest.raises(ValueError, match="class 8 has NaN"):
        head.index()
    monkeypatch.setattr("faiss.__version__", "1.15.1")
    with pytest.raises(ImportError, match=r"1\.16 or later"):
        head.index()
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ImportError, match=r"fewmax\[index\]"):
        head.index()
