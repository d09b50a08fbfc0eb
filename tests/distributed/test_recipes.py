"""The manual's recipes for each framework train as one process does, and resume."""

import contextlib
import os
from unittest import mock

import doc_examples
import pytest
import torch
from rank_pool import DEVICE, SIZE
from split_model import whole_state
from torch import distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import fewmax

pytestmark = [
    pytest.mark.on_ranks,
    pytest.mark.skipif((DEVICE, SIZE) != ("cpu", 2), reason="the recipes name two CPU ranks"),
]
RECIPES = [code for name, code in doc_examples.for_ranks().items() if "frameworks" in name]
# An epoch is then one step, and every class is drawn, so nothing is random.
SMALL = {4096: 256, 50_000: 1000}


@contextlib.contextmanager
def launched(folder):
    """As under torchrun, but in the pool's process group."""
    rank = str(dist.get_rank())
    variables = dict.fromkeys(["RANK", "LOCAL_RANK"], rank) | {"TORCHELASTIC_RUN_ID": "none"}
    variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2") | {"GROUP_RANK": "0"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    folder.mkdir(exist_ok=True)
    dist.barrier()  # the last checkpoint is written
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ, variables),
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
    ):
        yield


def run(mark, folder, epochs, every_line=False):
    (code,) = (each for each in RECIPES if mark in each)
    with launched(folder):
        return doc_examples.run(code, constants=SMALL | {10: epochs}, every_line=every_line)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mark", ["import lightning", "import accelerate", "DistributedDataParallel"]
)
def test_a_recipe_resumes_and_matches_one_process(mark, tmp_path):
    run(mark, tmp_path, 2)
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        names = run(mark, tmp_path, 4, every_line=True)
    assert len(steps) == 2
    torch.manual_seed(0)
    whole, (user, item) = names["Model"](), names["data"].tensors
    optimizer = fewmax.optim.AdamW(whole.parameters(), lr=0.01)
    for _ in range(4):
        whole.head(whole.users(user), item).backward()
        fewmax.optim.clip_grad_norm_(whole.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(names["model"].state_dict(), whole.state_dict(), rtol=0, atol=1e-4)


def test_lightning_validates_a_sharded_head_and_refuses_to_fit_it(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = torch.nn.Linear(4, 4)
            self.parts = torch.nn.ModuleDict({"head": fewmax.distributed.ShardedHead(4, 100)})

        def training_step(self, batch):
            return self.parts["head"](self.encoder(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.parts["head"].nll(*batch, reduction="mean"), sync_dist=True)

        def configure_optimizers(self):
            return fewmax.optim.AdamW(self.parameters())

    torch.manual_seed(0)
    whole, hidden, target = fewmax.Head(4, 100), torch.randn(8, 4), torch.randint(100, (8,))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(hidden, target), 4)
    (model := Model()).parts["head"].load_state_dict(whole.state_dict())
    expected = torch.nn.functional.cross_entropy(hidden @ whole.weight.T + whole.bias, target)
    with launched(tmp_path):
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1)
        assert trainer.validate(model, loader) == [{"loss": pytest.approx(expected.item())}]
        with pytest.raises(RuntimeError, match="shards for replicas"):
            trainer.fit(model, loader)


@pytest.mark.slow
def test_the_fsdp_recipe_resumes(tmp_path):
    halfway, resumed = (run("fully_shard", tmp_path / "a", epochs, True) for epochs in (2, 4))
    unbroken = whole_state(run("fully_shard", tmp_path / "b", 4)["model"])
    torch.testing.assert_close(whole_state(resumed["model"]), unbroken, rtol=0, atol=0)
    assert not whole_state(halfway["model"])["head.weight"].equal(unbroken["head.weight"])
