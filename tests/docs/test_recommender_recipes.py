"""The manual's recipes for RecTools and RePlay, against those libraries' own full softmax.

`make test-recommenders` installs them. Elsewhere these tests skip.
"""

import functools
import importlib
import sys

import pandas as pd
import pytest
import torch
from doc_examples import for_recommender_libraries
from torch.nn.utils import parameters_to_vector

ITEMS = 3000  # enough to be screened


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Imports a class of the manual from a file, as a user would."""

    def load(name):
        [code] = [code for code in for_recommender_libraries().values() if name in code]
        (tmp_path / "recipe.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return getattr(importlib.import_module("recipe"), name)

    monkeypatch.chdir(tmp_path)
    yield load
    sys.modules.pop("recipe", None)


def runs(count, length):
    """Rows in which item i is followed by i + 1."""
    return (torch.arange(count)[:, None] + torch.arange(length)) % ITEMS


def assert_same_loss_and_gradient(draw_loss, exact, model):
    """On average over draws. No difference at all would mean that nothing was sampled."""
    screened = sum(draw_loss() for _ in range(16)) / 16
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (screened, exact)]
    ours, theirs = (parameters_to_vector(g.contiguous() for g in each) for each in gradients)
    assert screened.item() == pytest.approx(exact.item(), abs=0.03)
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.15


@pytest.mark.parametrize(("distance", "temperature"), [("dot", 1), ("cosine", 0.1)])
def test_rectools(recipe, distance, temperature):
    models = pytest.importorskip("rectools.models")
    from rectools.dataset import Dataset
    from rectools.models.nn.transformers.lightning import TransformerLightningModule

    events = pd.DataFrame(
        [(user, item, 1.0, time) for user, row in enumerate(runs(ITEMS, 5).tolist())
         for time, item in enumerate(row)],
        columns=["user_id", "item_id", "weight", "datetime"],
    )  # fmt: skip
    dataset = Dataset.construct(events)
    model = models.SASRecModel(
        n_blocks=1,
        n_heads=1,
        n_factors=32,
        dropout_rate=0,
        session_max_len=4,
        lr=0.01,
        epochs=6,
        similarity_module_kwargs={"distance": distance},
        lightning_module_type=recipe("ScreenedModule"),
        lightning_module_kwargs={"logits_t": temperature},
    ).fit(dataset)
    users = list(range(100))
    best = model.recommend(users, dataset, k=5, filter_viewed=True)
    assert (best["item_id"] == best["user_id"] + 5).sum() > 80

    model.fit_trainer.save_checkpoint("model.ckpt")
    loaded = models.SASRecModel.load_from_checkpoint("model.ckpt")
    assert loaded.recommend(users, dataset, k=5, filter_viewed=True).equals(best)

    module, batch = model.lightning_model, next(iter(model.data_preparator.get_dataloader_train()))
    module.log = lambda *_, **__: None  # there is no trainer at work
    exact = TransformerLightningModule.training_step(module, batch, 0)
    assert_same_loss_and_gradient(lambda: module.training_step(batch, 0), exact, module)


def test_replay(recipe):
    data = pytest.importorskip("replay.data")
    from lightning import Trainer
    from replay.data.nn import TensorFeatureInfo, TensorSchema
    from replay.nn.lightning import LightningModule
    from replay.nn.lightning.optimizer import OptimizerFactory
    from replay.nn.sequential import SasRec
    from replay.nn.transform.template import make_default_sasrec_transforms

    feature = TensorFeatureInfo(
        "item_id",
        data.FeatureType.CATEGORICAL,
        is_seq=True,
        feature_hint=data.FeatureHint.ITEM_ID,
        cardinality=ITEMS,
        padding_value=ITEMS,
        embedding_dim=32,
    )
    schema = TensorSchema([feature])
    transform = torch.nn.Sequential(*make_default_sasrec_transforms(schema)["train"])
    rows = runs(ITEMS, 5)[torch.randperm(ITEMS)]
    rows[::2, :2] = ITEMS
    batches = [transform({"item_id": x, "item_id_mask": x != ITEMS}) for x in rows.split(128)]

    model = SasRec.from_params(schema, 32, 1, 1, max_sequence_length=4, dropout=0)
    full_softmax, loss_type = model.loss, recipe("ScreenedLoss")
    model = SasRec(model.body, loss_type(model.body.embedder))
    trainer = Trainer(max_epochs=6, logger=False, enable_progress_bar=False)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(LightningModule(model, OptimizerFactory(learning_rate=0.01)), loader)
    history = runs(100, 4)
    logits = model.eval()({"item_id": history}, history >= 0)["logits"]
    assert (logits.topk(5).indices == history[:, -1:] + 1).sum() > 80

    def loss_on(**changes):
        names = ("feature_tensors", "padding_mask", "positive_labels", "target_padding_mask")
        return model.train()(**{name: batches[0][name] for name in names} | changes)["loss"]

    twice = {
        name: batches[0][name].repeat(1, 1, 2)
        for name in ("positive_labels", "target_padding_mask")
    }
    for changes in ({}, twice):
        model.loss, screened = full_softmax, model.loss
        exact, model.loss = loss_on(), screened
        assert_same_loss_and_gradient(functools.partial(loss_on, **changes), exact, model)
