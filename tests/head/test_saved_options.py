"""A state gives the probabilities that it was trained for, or is refused."""

import copy
import io
import math

import pytest
import safetensors.torch
import torch
from reference import assert_near
from torch import nn
from torch.nn import functional as F

import fewmax
from fewmax import Head, TwoTowerHead, losses, samplers

V, D = 3000, 4
HIDDEN, TARGET = torch.linspace(-2, 2, 3 * D).view(3, D), torch.tensor([0, 5, 9])


class Squashing(losses.SampledSoftmax):
    def link(self, scores):
        return scores.tanh()


def by_torch(saved, own, folder):
    torch.save(saved.state_dict(), file := io.BytesIO())
    own.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def by_safetensors(saved, own, folder):
    own.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))


def by_checkpoint(saved, own, folder):
    fewmax.distributed.save(saved, folder)
    fewmax.distributed.load(own, folder)


def model(**options):
    return nn.ModuleDict({"head": Head(D, V, **options)})


def with_counts(**options):
    return model(sampler=samplers.Unigram(1 / torch.arange(1, V + 1), 8), **options)


each_way = pytest.mark.parametrize("load", [by_torch, by_safetensors, by_checkpoint])


@each_way
@pytest.mark.parametrize("build", [model, with_counts])
@pytest.mark.parametrize(
    "options",
    [
        {"cosine": True},
        {"scale": 2.3, "softcap": 1.5},
        {"loss": losses.NegativeSampling()},
        {"loss": losses.GBCE(0.3), "cosine": True, "scale": 7},
        {"loss": losses.SampledLogistic(), "bias": False},
    ],
    ids=str,
)
def test_options_that_were_not_given_come_from_the_state(load, build, options, tmp_path):
    saved, own = build(**options), build(bias=options.get("bias", True))
    load(saved, own, tmp_path)
    assert_near(own.head.log_prob(HIDDEN), saved.head.log_prob(HIDDEN))
    assert own.head(HIDDEN, TARGET).isfinite()


@each_way
@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        ({"cosine": True}, {"scale": 1}, "scale=10.0, but the head has scale=1.0"),
        ({"scale": 2}, {"cosine": True}, "cosine=False, but the head has cosine=True"),
        ({"scale": 2}, {"softcap": 3}, "softcap=None, but the head has softcap=3.0"),
        ({"loss": losses.GBCE(0.5)}, {"loss": losses.GBCE()}, "calibration=0.5.*calibration=0.75"),
        ({"loss": losses.NegativeSampling()}, {"loss": losses.NCE()}, "NegativeSampling.*NCE"),
        ({"loss": losses.NCE(3)}, {"loss": losses.NCE(2)}, "log_z=3.0.*log_z=2.0"),
        ({"loss": Squashing()}, {}, "a loss of your own"),
    ],
    ids=str,
)
def test_other_options_are_refused_and_nothing_changes(load, saved, own, message, tmp_path):
    before = copy.deepcopy(own := with_counts(**own))
    with pytest.raises(RuntimeError, match=f"state of head was trained with .*{message}"):
        load(with_counts(**saved), own, tmp_path)
    assert own.head.log_prob(HIDDEN).equal(before.head.log_prob(HIDDEN))


def test_the_default_sampler_cannot_stand_for_a_saved_q():
    with pytest.raises(RuntimeError, match=r"NegativeSampling\(\) and its sampler"):
        by_torch(with_counts(loss=losses.NegativeSampling()), model(), None)


def test_a_default_head_opens_a_checkpoint_that_has_a_sampler(tmp_path):
    by_checkpoint(saved := with_counts(), own := model(), tmp_path)
    assert_near(own.head.log_prob(HIDDEN), saved.head.log_prob(HIDDEN))


def test_a_plain_state_is_a_linear_layers_and_suits_any_loss_that_reads_it_alike():
    head, linear = Head(D, V, loss=losses.NCE()), nn.Linear(D, V)
    linear.load_state_dict(head.state_dict())
    for loss in (None, losses.Softmax(), losses.BlackOut()):
        by_torch(head, other := Head(D, V, loss=loss), None)
        assert_near(other.log_prob(HIDDEN), linear(HIDDEN).log_softmax(1))
    by_torch(linear, cosine := Head(D, V, cosine=True), None)
    assert cosine.scale == 10
    with pytest.raises(RuntimeError, match="cosine=False"):
        by_torch(head, cosine, None)


def test_a_scheduled_scale_resumes():
    saved, own = model(scale=4), model(scale=4)
    for scale in (6.1, 9.0):
        saved.head.scale = scale
        by_safetensors(saved, own, None)
        assert own.head.scale == scale


@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_state_without_a_record_keeps_the_defaults_of_its_release(has_metadata):
    state = with_counts(cosine=True, scale=1, bias=False).state_dict()
    del state["head._score_options"]
    state._metadata["head"].update(loss="NCE(log_z=0.0)", score_options="cosine=True")
    own = with_counts(cosine=True, bias=False, loss=losses.NCE())
    own.load_state_dict(state if has_metadata else dict(state))
    cosines = F.cosine_similarity(HIDDEN, state["head.weight"][TARGET])
    assert_near(own.head.score(HIDDEN, TARGET), cosines)


def test_a_cosine_takes_a_scale_of_ten_by_default():
    head, drawn = Head(D, 9, cosine=True, bias=False), samplers.Uniform(9, 9)(TARGET % 9)
    scores = 10 * F.cosine_similarity(HIDDEN[:, None], head.weight, 2)
    inputs = (HIDDEN, head.weight, TARGET % 9, drawn)
    value = fewmax.functional.sampled_loss(*inputs, loss=head.loss, cosine=True)
    assert_near(head.log_prob(HIDDEN), scores.log_softmax(1))
    assert_near(value, F.cross_entropy(scores, TARGET % 9))


@each_way
@pytest.mark.filterwarnings("error:NCE")
def test_nce_takes_a_log_z_that_fits_and_a_state_brings_its_own(load, tmp_path):
    linear, loss = nn.Linear(D, V), losses.NCE()
    nn.init.constant_(linear.bias, 3)
    tower = TwoTowerHead(D, V, nn.Embedding(V, D), loss=loss)
    saved, own = Head.from_linear(linear, loss=loss), Head(D, V, loss=loss)
    assert saved.log_partition(0 * HIDDEN).abs().max() < 0.05
    assert (tower.loss.log_z, own.loss.log_z) == (pytest.approx(math.log(V), abs=0.05), 0)
    load(saved, own, tmp_path)
    assert_near(own.score(HIDDEN, TARGET), saved.score(HIDDEN, TARGET))
    load(tower, copy.deepcopy(tower), tmp_path)
