"""Score options, label smoothing and paired scores on Triton, against the formulas in float64."""

import pytest
import torch
from reference import assert_near
from reference_scores import OPTIONS, all_scores, check_against_formula, check_pairs, names
from torch.nn import functional as F

from fewmax import Head, losses, samplers
from fewmax.optim import AdamW

EVERY_OPTION = OPTIONS[-1]
IN_THE_KERNELS = {"cosine": True, "scale": 6, "softcap": 5}
each_sharing = pytest.mark.parametrize("per_example", [False, True], ids=["shared", "own"])


@each_sharing
@pytest.mark.parametrize("options", [*OPTIONS, IN_THE_KERNELS], ids=names)
def test_each_option_follows_the_formula(device, options, per_example):
    loss, sparse = losses.SampledSoftmax(), len(options) % 2 == 0
    check_against_formula(loss, options, per_example, "triton", device, sparse)


@each_sharing
@pytest.mark.parametrize("loss", [losses.NCE(), losses.BlackOut(), losses.GBCE()], ids=repr)
def test_other_losses_take_the_options(device, loss, per_example):
    check_against_formula(loss, IN_THE_KERNELS, per_example, "triton", device)


def test_options_on_long_rows(device):
    check_against_formula(losses.SampledSoftmax(), IN_THE_KERNELS, True, "triton", device, d=1100)


@pytest.mark.slow
@each_sharing
def test_a_bfloat16_table_beside_a_float32_bias(device, per_example):
    given = (losses.NCE(), OPTIONS[2], per_example, "triton", device)
    check_against_formula(*given, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "sparse", "dtype", "width"),
    [
        ({}, True, torch.float32, 37),
        ({}, False, torch.bfloat16, 1),
        (OPTIONS[2], False, torch.float32, 5),
        (EVERY_OPTION, True, torch.bfloat16, 5),
    ],
)
def test_paired_scores_follow_the_formula(device, monkeypatch, options, sparse, dtype, width):
    monkeypatch.setattr("fewmax._kernels.gpu.self_check.fault", lambda *check, **settings: "")
    monkeypatch.delattr("fewmax._kernels.reference.backend.Backend.paired_scores")
    check_pairs(options, "auto", device, sparse, dtype, width)


@pytest.mark.parametrize(
    "options", [EVERY_OPTION, {"cosine": True, "scale": 1, "label_smoothing": 0.1}], ids=names
)
def test_soft_targets_and_options_never_synchronise(device, refusing_syncs, options):
    head = Head(4, 6, sampler=samplers.Uniform(6, 6), sparse=True, device=device, **options)
    hidden, target = torch.randn(2, 4, device=device), torch.tensor([[0, 3], [5, 1]], device=device)
    weights, optimizer = torch.tensor([[0.3, 0.7]] * 2, device=device), AdamW(head.parameters())
    head(hidden, target, target_weights=weights).backward()  # the first call checks the kernels
    optimizer.step()
    optimizer.zero_grad()
    leaves = (hidden, head.weight, head.bias)
    each = [
        F.cross_entropy(all_scores(*leaves, ids, **options), ids, label_smoothing=0.1)
        for ids in target.T
    ]
    with refusing_syncs():
        found = head(hidden, target, target_weights=weights)
        found.backward()
        optimizer.step()
    assert_near(found, 0.3 * each[0] + 0.7 * each[1])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_torch_compile_holds_the_options_in_one_graph(device):
    torch.compiler.reset()
    head = Head(4, 6, sampler=samplers.Uniform(6, 6), device=device, **IN_THE_KERNELS)
    hidden, target = torch.randn(3, 4, device=device), torch.arange(3, device=device)
    compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
    for head.margin in (0.1, 0.3):
        options = IN_THE_KERNELS | {"margin": head.margin}
        scores = all_scores(hidden, head.weight, head.bias, target, **options)
        values = [compiled(hidden, target), F.cross_entropy(scores, target)]
        grads = [torch.autograd.grad(each, [head.weight, head.bias]) for each in values]
        for pair in (values, *zip(*grads, strict=True)):
            assert_near(*pair)
