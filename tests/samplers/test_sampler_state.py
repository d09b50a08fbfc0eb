"""Whatever other tools do to a sampler's buffers, its Q stays that of its draws."""

import copy
import pickle
import threading
from pathlib import Path

import pytest
import stored_heads
import torch
from reference import assert_near
from torch import nn
from torch.optim import swa_utils

from fewmax import Head, losses
from fewmax.hf import noise
from fewmax.hf.logits import Logits
from fewmax.samplers import InBatch, LogUniform, Mixed, Online, Uniform, Unigram

V, K = 300, 16
CLASSES = torch.arange(V)
COUNTS = [int(1e6 / (1 + (7 * i) % V) ** 2) for i in range(V)]
SAMPLERS = {
    "unigram": lambda: Unigram(COUNTS, K, per_example=True),
    "independent": lambda: LogUniform(V, K, draw="independent", per_example=True),
    "online": lambda: Online(V, K, memory=900, per_example=True),
    "mixed": lambda: Mixed(
        Online(V, K // 2, per_example=True), Uniform(V, K // 2, per_example=True)
    ),
}


def new_head(name):
    return Head(2, V, loss=losses.NegativeSampling(), sampler=SAMPLERS[name]())


def train(head, steps=1):
    for _ in range(steps):
        head(torch.ones(200, 2), torch.tensor(COUNTS).double().multinomial(200, True))
    return head


def old_sample(name, version=1):
    path = Path(__file__).parents[1] / f"samples/torch-{version}.pt"
    return torch.load(path, weights_only=False)[name]


def q_of(sampler):
    return sampler.log_q(CLASSES).exp()


def draws(sampler, count=4000):
    return sampler(CLASSES.new_zeros(count), generator=torch.Generator().manual_seed(0))


def assert_draws_follow_q(sampler):
    drawn, q = draws(sampler.eval()), q_of(sampler)
    assert q.sum() == pytest.approx(K, rel=1e-4)
    assert_near(drawn.log_q.exp(), q[drawn.ids])
    errors = drawn.ids.flatten().bincount(minlength=V) - 4000 * q
    assert (errors.abs() < 5 * (4000 * q).sqrt() + 2).all()


def averaged_model(head, make):
    average = swa_utils.AveragedModel(
        head, use_buffers=True, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)
    )
    for _ in range(30):
        average.update_parameters(train(head))
    return average.module


def ema_in_place(view):
    def treat(head, make):
        average = copy.deepcopy(head)
        for _ in range(30):
            values = (each.state_dict().values() for each in (average, train(head)))
            for ours, theirs in zip(*values, strict=True):
                view(ours).copy_(0.9 * ours + 0.1 * theirs)
        return average

    return treat


def loaded(change, **options):
    def treat(head, make):
        first, other = copy.deepcopy(head.state_dict()), make()
        last = train(head, 3).state_dict()
        other.load_state_dict({key: change(first[key], last[key]) for key in last}, **options)
        return other

    return treat


def cast_buffers(head, make):
    for buffer in head.buffers():
        buffer.data = buffer.bfloat16() if buffer.is_floating_point() else buffer.data
    return head


def uninitialised(head, make):
    head = copy.deepcopy(head)
    for buffer in head.buffers():
        buffer.copy_(1e4 * torch.randn(buffer.shape))
    return head


def from_meta(head, make):
    with torch.device("meta"):
        other = make()
    other.load_state_dict(copy.deepcopy(head.state_dict()), assign=True)
    return other


TREATMENTS = {
    "AveragedModel": averaged_model,
    "EMA in place": ema_in_place(lambda tensor: tensor),
    "EMA through data": ema_in_place(lambda tensor: tensor.data),
    "mean of checkpoints": loaded(lambda first, last: (first + last) / 2),
    "float16 state": loaded(lambda first, last: last.half()),
    "bfloat16 state, assigned": loaded(lambda first, last: last.bfloat16(), assign=True),
    "cast buffers": cast_buffers,
    "uninitialised": uninitialised,
    "to_empty": lambda head, make: copy.deepcopy(head).to("meta").to_empty(device="cpu"),
    "assigned from meta": from_meta,
    "pickled": lambda head, make: pickle.loads(pickle.dumps(head)),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("treatment", TREATMENTS)
def test_no_treatment_corrupts_a_sampler(name, treatment):
    head = train(new_head(name), 3)
    sampler = TREATMENTS[treatment](head, lambda: new_head(name)).sampler
    assert_draws_follow_q(sampler)
    assert (q_of(sampler) - q_of(head.sampler)).abs().sum() < 0.1 * K
    for _ in range(6):
        sampler.train()(CLASSES)
    assert_draws_follow_q(sampler)
    resumed = SAMPLERS[name]().eval()
    resumed.load_state_dict(sampler.state_dict())
    assert torch.equal(draws(resumed, 9).ids, draws(sampler, 9).ids)


def test_an_averaged_model_follows_what_the_sampler_learns():
    head = new_head("online")
    average = averaged_model(head, None)
    assert (q_of(average.sampler) - q_of(head.sampler)).abs().sum() < 0.1 * K


@pytest.mark.parametrize("power", [0, 0.3, 1])
@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize("k", [1, 40, 5000])
def test_other_counts_take_the_saved_q_and_strata(power, draw, k):
    counts, classes = (1e5 / torch.arange(1, 5001))[torch.randperm(5000)].int(), torch.arange(5000)
    source, other = (Unigram(each, k, power=power, draw=draw) for each in (counts, 1 + classes))
    other.load_state_dict(source.state_dict())
    ours, theirs = (s(classes, generator=torch.Generator().manual_seed(0)) for s in (source, other))
    torch.testing.assert_close(vars(ours), vars(theirs), rtol=0, atol=0)
    assert torch.equal(source.log_prior(), other.log_prior())
    (other := Uniform(5000, k, draw=draw)).load_state_dict(source.state_dict())
    assert torch.equal(source.log_q(classes), other.log_q(classes))


@pytest.mark.parametrize("name", ["unigram", "online"])
def test_a_state_may_come_one_key_at_a_time(name):
    source = train(new_head(name), 3).sampler
    other = Unigram([1] * V, K) if name == "unigram" else SAMPLERS[name]()
    for key, value in source.state_dict().items():
        other.load_state_dict({key: value}, strict=False)
    assert torch.equal(q_of(other), q_of(source))


def test_a_rounded_state_of_other_counts_gives_about_their_q():
    source, other = SAMPLERS["unigram"](), Unigram([1] * V, K, per_example=True)
    other.load_state_dict({key: each.bfloat16() for key, each in source.state_dict().items()})
    assert_draws_follow_q(other)
    assert (q_of(other) - q_of(source)).abs().sum() < 0.05 * K


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_senseless_state_is_refused_and_changes_nothing(name):
    sampler = train(new_head(name)).sampler
    before = q_of(sampler)
    with pytest.raises(RuntimeError, match="damaged"):
        sampler.load_state_dict(
            {key: each * torch.nan for key, each in sampler.state_dict().items()}
        )
    assert torch.equal(q_of(sampler), before)


def test_independent_draws_do_not_pass_for_stratified_ones():
    with pytest.raises(RuntimeError, match="not stratified"):
        Unigram(COUNTS, K).load_state_dict(Unigram(COUNTS, K, draw="independent").state_dict())


def test_an_old_state_with_corrupt_alias_tables_is_repaired():
    saved = old_sample("unigram")
    state = {k: v if v.is_floating_point() else v // 2 for k, v in saved["head_state"].items()}
    head = Head(4, 23, loss=losses.NCE(), sampler=Unigram([1] * 23, 5))
    head.load_state_dict(state)
    right = Unigram(stored_heads.COUNTS, 5)
    assert torch.equal(draws(head.sampler).ids, draws(right).ids)


def test_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config, counts=None):
            super().__init__(config)
            self.body = nn.Linear(2, 2)
            if counts:
                self.head = Head(2, V, sampler=Mixed(Online(V, 8, memory=50), Unigram(counts, 8)))
            self.post_init()

    Model(Model.config_class()).save_pretrained(tmp_path / "body")
    model = Model.from_pretrained(tmp_path / "body", counts=COUNTS)
    assert_near(q_of(model.head.sampler), 8 / V + q_of(Unigram(COUNTS, 8)))
    train(model.train().head)
    model.save_pretrained(tmp_path / "whole")
    again = Model.from_pretrained(tmp_path / "whole", counts=[1] * V, dtype=torch.bfloat16)
    assert torch.equal(q_of(again.head.sampler), q_of(model.head.sampler))


@pytest.mark.filterwarnings("ignore")
def test_lightnings_weight_averaging():
    """It swaps the average in through `.data` for each validation, and keeps it at the end."""
    lightning, seen = pytest.importorskip("lightning.pytorch"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(map(new_head, SAMPLERS))
            self.heads.append(Head(2, V, sampler=Mixed(InBatch(V, memory=900), Uniform(V, 4))))

        def training_step(self, target):
            seen.append(target)
            return sum(head(torch.ones(len(target), 2), target) for head in self.heads)

        def validation_step(self, target):
            for head in self.heads[:-1]:
                assert_draws_follow_q(head.sampler)
            assert self.heads[-1](torch.ones(len(target), 2), target).isfinite()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def on_train_epoch_end(self):  # the swaps have lost no count
            counts = torch.cat(seen)[-900:].bincount(minlength=V)
            assert_near(q_of(self.heads[2].sampler), K * (0.75 * counts / counts.sum() + 0.25 / V))

    batches = list(torch.tensor(COUNTS).double().multinomial(600, True).view(6, 100))
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    averaging = lightning.callbacks.WeightAveraging(avg_fn=swa_utils.get_ema_avg_fn(0.9))
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=averaging, **quiet)
    loaders = (torch.utils.data.DataLoader(each, None) for each in (batches, batches[:1]))
    trainer.fit(model := Model(), *loaders)
    assert model.training_step(batches[0]).isfinite()
    model.validation_step(batches[0])
    assert torch.equal(q_of(model.heads[0].sampler), q_of(SAMPLERS["unigram"]()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_draw_ignores_the_default_type(dtype):
    """Lightning's "16-true", "bf16-true" and "64-true" change it during each step."""
    size, target = 300_007, torch.arange(999)
    sampler = Mixed(Online(size, 64), InBatch(size), Uniform(size, 64)).eval()
    logits = Logits(hidden=(torch.randn(999, 2),), weights=(torch.randn(size, 2),))

    def draws():
        torch.manual_seed(0)
        found = (sampler(target), noise.draw(logits, target, 64))
        return [sampler.log_prior(), *map(vars, found)]

    expected = draws()
    torch.set_default_dtype(dtype)
    try:
        actual = draws()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_distributed_checkpoint_loads_in_place(name, tmp_path):
    from torch.distributed import checkpoint

    source = train(new_head(name), 3).sampler
    other = (
        Unigram([1] * V, K, power=0.3, per_example=True) if name == "unigram" else SAMPLERS[name]()
    )
    checkpoint.save(source.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    checkpoint.load(other.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(vars(draws(other, 9)), vars(draws(source, 9)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["unigram", "online", "mixed"])
def test_an_old_state_loads_in_place_from_a_distributed_checkpoint(name, tmp_path):
    from torch.distributed import checkpoint

    saved, head = old_sample(name), stored_heads.HEADS[name]()
    checkpoint.save(saved["head_state"], checkpoint_id=tmp_path, no_dist=True)
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=name != "online")
    checkpoint.load(head.state_dict(), checkpoint_id=tmp_path, planner=planner, no_dist=True)
    assert_near(head.sampler.log_q(torch.arange(23)), saved["log_q"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_old_distributed_checkpoint_converts_without_its_counts(tmp_path):
    from torch.distributed.checkpoint import format_utils, save

    saved = old_sample("independent")
    save(saved["head_state"], checkpoint_id=tmp_path / "old", no_dist=True)
    format_utils.dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    sampler = Unigram([1] * 23, 4, power=0.5, draw="independent", per_example=True)
    head = Head(4, 23, loss=losses.NegativeSampling(), sampler=sampler)
    head.load_state_dict(torch.load(tmp_path / "whole.pt"))
    assert_near(head.log_prob(saved["hidden"]), saved["log_prob"])


@pytest.mark.parametrize(("name", "k"), [("unigram", 5), ("independent", 4), ("log-uniform", 6)])
def test_an_old_states_q_outlives_other_counts_retiring_and_saving_again(name, k):
    def build():
        return Unigram([1] * 23, k, draw="independent" if name == "independent" else "stratified")

    saved, classes = old_sample(name, 2), torch.arange(23)
    state = {key[8:]: value for key, value in saved["head_state"].items() if "sampler." in key}
    first, second = build(), build()
    first.load_state_dict(state)
    first.observe_retired(classes == 3)
    second.load_state_dict(first.state_dict())
    first.observe_retired(None)
    for sampler in (first, second, pickle.loads(pickled := pickle.dumps(first))):
        assert torch.equal(sampler.log_q(classes), saved["log_q"])
    assert b"_legacy" not in pickled
    second.load_state_dict(build().state_dict())
    assert torch.equal(second.log_q(classes), build().log_q(classes))
    assert list(second.state_dict()) == ["frequencies", "settings"]
    with pytest.raises(RuntimeError, match=f"draws {k} candidates, and this one 9"):
        Uniform(23, 9).load_state_dict(state)


def test_threads_count_every_target():
    online = Online(V, K)
    shared = [online, Mixed(online, Uniform(V, 2)), Mixed(InBatch(V), online)]

    def work(sampler):
        for _ in range(60):
            sampler(CLASSES[:50])

    threads = [threading.Thread(target=work, args=(each,)) for each in 2 * shared]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert online.seen == 6 * 60 * 50
    assert_near(q_of(online), K * (0.75 * (CLASSES < 50) / 50 + 0.25 / V))
