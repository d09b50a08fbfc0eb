"""An optimizer's state through the tools that save, convert and compile it."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from reference import assert_near
from sparse_models import Model, each_optimizer, row_gradient, twins
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from fewmax.optim import AdamW, RowAdagrad, clip_grad_norm_


def train(model, optimizer, steps, step=None):
    for number in steps:
        torch.manual_seed(number)
        model(torch.randint(30, (3,))).backward()
        (step or optimizer.step)()
        optimizer.zero_grad()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def through_dcp(folder, saved, model, optimizer, options=None, **loading):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of having no process group
        dcp.save(saved, checkpoint_id=folder)
        state = get_optimizer_state_dict(model, optimizer, options=options)
        dcp.load(state, checkpoint_id=folder, **loading)
    set_optimizer_state_dict(model, optimizer, state, options=options)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["dcp", "flat dcp", "pickle"])
def test_a_resumed_run_is_the_unbroken_one(optimizer_type, dtype, way, tmp_path):
    model = Model().to(dtype)
    optimizer = optimizer_type(model.parameters(), 0.05, weight_decay=0.2)
    train(model, optimizer, range(6))
    resumed, again = copy.deepcopy((model, optimizer))
    if way != "pickle":
        options = StateDictOptions(flatten_optimizer_state_dict=way == "flat dcp")
        again = optimizer_type(resumed.parameters(), 0.05, weight_decay=0.2)
        saved = get_optimizer_state_dict(model, optimizer, options=options)
        through_dcp(tmp_path, saved, resumed, again, options)
    assert torch.equal(train(resumed, again, range(6, 12)), train(model, optimizer, range(6, 12)))


def test_a_distributed_checkpoint_without_the_newer_keys_loads_in_part(tmp_path):
    model = Model()
    optimizer = AdamW(model.parameters(), 0.05, weight_decay=0)
    train(model, optimizer, range(6))
    saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    del saved["state"]["linear.weight"]["last_step"]
    resumed = copy.deepcopy(model)
    again = AdamW(resumed.parameters(), weight_decay=0)
    through_dcp(
        tmp_path, saved, resumed, again, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    assert torch.equal(train(resumed, again, range(6, 9)), train(model, optimizer, range(6, 9)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_state_without_its_past_rates_decays_at_the_saved_one(dtype):
    parameter = nn.Parameter(torch.ones(2, dtype=dtype))
    optimizer = AdamW([parameter], lr=0.1, weight_decay=0.5)
    state = {"exp_avg": torch.zeros(2), "exp_avg_sq": torch.zeros(2), "step": torch.tensor(10)}
    state["last_step"] = torch.tensor([10, 3])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
    optimizer.param_groups[0]["lr"] = 1.0
    parameter.grad = row_gradient(parameter, [0, 1], torch.zeros(2, dtype=dtype))
    optimizer.step()
    assert parameter.tolist() == pytest.approx([0.5, 0.5 * 0.95**7])


def test_a_weight_decay_that_starts_at_a_save_is_not_charged_for_earlier_steps():
    parameter = nn.Parameter(torch.ones(2, 1))
    optimizer = AdamW([parameter], lr=0.1, weight_decay=0)
    for row in [0] * 5 + [1]:
        if row:
            optimizer.param_groups[0]["weight_decay"] = 0.1
            optimizer.load_state_dict(optimizer.state_dict())
        parameter.grad = row_gradient(parameter, [row], torch.zeros(1, 1))
        optimizer.step()
    assert parameter[1].item() == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (torch.optim.AdamW, AdamW),
        (torch.optim.Adam, AdamW),
        (torch.optim.SparseAdam, AdamW),
        (torch.optim.Adagrad, RowAdagrad),
    ],
)
def test_torchs_own_state_loads_and_goes_on_alike(theirs, ours):
    mine, other = twins(3, 1)
    source, optimizer = theirs([other], lr=0.1), ours([mine], weight_decay=0)
    for step in range(6):
        if step == 3:
            mine.data.copy_(other)
            optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
        mine.grad = row_gradient(mine, range(3))
        other.grad = mine.grad if theirs is torch.optim.SparseAdam else mine.grad.to_dense()
        source.step()
        optimizer.step()
    assert_near(mine, other)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings", "cause"),
    [
        (AdamW, torch.optim.SGD, {"momentum": 0.9}, "another kind"),
        (AdamW, torch.optim.Adamax, {}, "lacks exp_avg_sq"),
        (AdamW, RowAdagrad, {}, "another kind"),
        (AdamW, torch.optim.Adam, {"weight_decay": 0.1}, "decoupled"),
        (AdamW, torch.optim.AdamW, {"amsgrad": True}, "amsgrad"),
        (RowAdagrad, AdamW, {}, "another kind"),
        (RowAdagrad, torch.optim.RMSprop, {}, "lacks sum"),
        (RowAdagrad, torch.optim.Adagrad, {"weight_decay": 0.1}, "decoupled"),
        (RowAdagrad, torch.optim.Adagrad, {"lr_decay": 0.1}, "lr_decay"),
    ],
)
def test_a_state_that_cannot_go_on_is_refused_and_changes_nothing(ours, theirs, settings, cause):
    parameter = nn.Parameter(torch.ones(3, 2))
    parameter.grad = torch.ones(3, 2)
    source, optimizer = theirs([parameter], **settings), ours([parameter], 0.25)
    source.step()
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(source.state_dict())
    torch.testing.assert_close(optimizer.state_dict(), before)


@each_optimizer
@pytest.mark.parametrize("shape", [(4, 1), (2, 64), (9, 64)])
@pytest.mark.parametrize("is_first_step", [False, True])
def test_a_gradient_of_an_earlier_shape_is_refused(optimizer_type, shape, is_first_step):
    first, parameter = twins(4, 64)
    optimizer = optimizer_type([first, parameter])
    first.grad = parameter.grad = row_gradient(parameter, [1, 3])
    if not is_first_step:
        optimizer.step()
    before, parameter.data = first.detach().clone(), torch.zeros(shape)
    with pytest.raises(ValueError, match=r"gradient has shape \(4, 64\)"):
        optimizer.step()
    assert torch.equal(first, before)


@each_optimizer
@pytest.mark.parametrize("spelling", ["method", "function"])
def test_a_compiled_step_is_the_eager_one(optimizer_type, spelling):
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = Model()
        optimizer = optimizer_type(model.parameters(), 0.1, weight_decay=0.1)

        def clip_and_step(model=model, optimizer=optimizer):
            clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        step = optimizer.step if spelling == "method" else clip_and_step
        step = torch.compile(step, backend="eager") if compiled else step
        results.append(train(model, optimizer, range(4), step))
    assert torch.equal(*results)
