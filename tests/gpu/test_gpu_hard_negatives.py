import copy

import pytest
import torch

import fewmax
from fewmax import losses, samplers

D, V = 8, 96


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.NCE()], ids=repr)
def test_hard_negatives_match_plain_torch_and_never_synchronise(device, refusing_syncs, loss):
    sampler = samplers.HardNegatives(samplers.Uniform(V, 4))
    plain = fewmax.Head(D, V, loss=loss, sampler=sampler, backend="torch", device=device)
    hidden, target = 3 * torch.randn(5, D, device=device), torch.tensor([3, -100, 7, 7, 90])
    target, exclude = target.to(device), torch.randint(V, (5, 6), device=device)
    for _ in range(40):
        plain(hidden, target)
    fused, found = copy.deepcopy(plain), []
    fused.backend = "triton"
    copy.deepcopy(fused)(hidden.requires_grad_(), target, exclude=exclude).backward()  # self-checks
    for head in (fused, plain):
        torch.manual_seed(1)
        with refusing_syncs():
            value = head(hidden, target, exclude=exclude)
            found.append([value, *torch.autograd.grad(value, (hidden, *head.parameters()))])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert found[0][2].any(1).sum() > 3 + 4  # more rows than the targets and the shared draw
