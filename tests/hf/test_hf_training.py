"""A patched model under `Trainer`, accelerate and PEFT, and what its draws converge to."""

import copy
import statistics

import pytest
import torch
from hf_models import (
    LARGE,
    V,
    assert_same,
    batch,
    build,
    build_large,
    error_of,
    is_sampled,
    long_batch,
    step,
    transformers,
)
from marks import slow_where

import fewmax
from fewmax import hf
from fewmax.hf import noise
from fewmax.hf.logits import Logits
from fewmax.hf.objective import Objective
from fewmax.samplers.hard_negatives import routes

peft, accelerate = map(pytest.importorskip, ("peft", "accelerate"))
pytestmark = pytest.mark.filterwarnings("error:fewmax")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Its settings, such as mixed precision, belong to the process."""
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer(model, folder, sparse=False, compute_loss_func=None, **settings):
    """Its examples have different numbers of labels, and a column that is no argument."""
    rows = [{name: value[i] for name, value in batch().items()} for i in range(3)]
    rows = [row | {"source": "a text"} for row in rows] * 2
    defaults = {"max_steps": 4, "learning_rate": 0.01, "adam_epsilon": 1e-4, "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, **defaults | settings
    )
    optimizer = fewmax.optim.AdamW(model.parameters(), 0.01, eps=1e-4, weight_decay=0)
    return transformers.Trainer(
        model,
        arguments,
        data_collator=torch.utils.data.default_collate,
        train_dataset=rows,
        eval_dataset=rows,
        optimizers=(optimizer if sparse else None, None),
        compute_loss_func=compute_loss_func,
    )


def assert_same_weights(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "sparse"),
    slow_where(
        [("gemma2", True), ("llama", False), ("bert", False)], lambda name, _: name != "llama"
    ),
)
def test_trainer_takes_the_unpatched_steps_at_every_class(tmp_path, name, sparse):
    own, patched = build(name), hf.patch(build(name), V, sparse=sparse)
    losses = []
    for model in (own, patched):
        run = trainer(model, tmp_path, sparse and model is patched)
        losses.append((run.train().training_loss, run.evaluate()["eval_loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert_same_weights(patched, own)
    assert run.predict(run.eval_dataset).predictions.shape == (6, 10, V)


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("num_samples", [None, 8])
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, monkeypatch, num_samples, sparse):
    monkeypatch.setattr(routes, "is_exact_cheaper", lambda *_: False)
    whole, resumed = (hf.patch(build("gpt2"), num_samples, sparse=sparse) for _ in range(2))
    trainer(whole, tmp_path, sparse, save_strategy="steps", save_steps=2).train()
    trainer(resumed, tmp_path, sparse).train(str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed, whole, 1e-6)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_same_weights(opened, whole, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing_factor": 0.1},
        {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.square().mean()},
    ],
)
def test_a_trainer_that_keeps_the_labels_back_is_refused(tmp_path, settings):
    own, patched = build("gpt2"), hf.patch(build("gpt2"))
    with pytest.raises(ValueError, match=f"{next(iter(settings))}.*unpatch"):
        trainer(patched, tmp_path, **settings).train()
    assert_same_weights(patched, own, 0)
    for model in (own, hf.unpatch(patched)):
        trainer(model, tmp_path, **settings).train()
    assert_same_weights(patched, own, 0)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_full_logits_may_be_read_and_may_train_beside_the_sampled_loss(name):
    model, ids = hf.patch(build(name)), batch()["input_ids"]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})
    logits = model.forward(**inputs).logits  # as PEFT calls it
    with pytest.raises(ValueError, match="without its sampled loss"):
        logits.sum().backward()
    (model(**inputs).logits.sum() + model(**batch()).loss).backward()


def test_a_forward_that_replaces_the_patched_one_is_refused_until_it_is_patched():
    model = hf.patch(build("llama"))
    step(model, batch())
    model.forward = type(model).forward.__get__(model)
    with pytest.raises(ValueError, match="without its sampled loss"):
        step(model, batch())
    assert is_sampled(hf.patch(model))


@pytest.mark.parametrize("patch_first", [True, False])
def test_accelerates_autocast_wrapper(patch_first):
    model, accelerator = build("gpt2"), accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.prepare(hf.patch(model, 8) if patch_first else model)
    assert is_sampled(hf.patch(model, 8))
    sampled = step(hf.patch(model, V), batch())
    assert not is_sampled(hf.unpatch(model))
    assert_same(sampled, step(model, batch()), 0.03)
    assert not is_sampled(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


ADAPTERS = {
    "a frozen head": {"target_modules": ["q_proj"]},
    "a trained head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "LoRA on the head": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2},
    "DoRA on the head": {"target_modules": ["lm_head"], "use_dora": True},
    "a few trained tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 50]},
}


def adapted(model, adapter):
    torch.manual_seed(0)
    settings = {"task_type": "CAUSAL_LM", "r": 2, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**settings, **ADAPTERS[adapter]))


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(("name", "patch_first"), [("phi", True), ("gemma2", False)])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_peft(name, patch_first, adapter):
    own = step(adapted(build(name), adapter), batch())
    model = adapted(hf.patch(build(name), V) if patch_first else build(name), adapter)
    model = model if patch_first else hf.patch(model, V)
    assert_same(step(model, batch()), own)
    assert is_sampled(model)
    assert is_sampled(copy.deepcopy(model).merge_and_unload())
    assert not is_sampled(hf.unpatch(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 50]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ],
)
@pytest.mark.parametrize("patch_first", [True, False])
def test_sparse_tables_beside_an_adapter_on_the_embedding(settings, patch_first):
    model = hf.patch(build("llama"), V, sparse=True) if patch_first else build("llama")
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))
    patched = step(model if patch_first else hf.patch(model, V, sparse=True), batch())
    sparse = [n for n, p in model.named_parameters() if p.grad is not None and p.grad.is_sparse]
    assert [name.split(".")[-4] for name in sparse] == settings.get("modules_to_save", [])
    assert_same(patched, step(hf.unpatch(model), batch()))
    assert not any(p.grad is not None and p.grad.is_sparse for p in model.parameters())


def assert_unbiased(draws, exact):
    """The mean of 16 unbiased gradients has a quarter of their error. Returns that error."""
    mean = {name: sum(found[name] for found in draws) / len(draws) for name in exact}
    error = statistics.fmean(error_of(found, exact) ** 2 for found in draws) ** 0.5
    torch.testing.assert_close(mean["loss"], exact["loss"], atol=0.02, rtol=0)
    assert error > 1e-3
    assert error_of(mean, exact) < 0.4 * error
    return error


def assert_estimates(model, options):
    own = step(hf.unpatch(model), long_batch())
    hf.patch(model, **options)
    assert assert_unbiased([step(model, long_batch(), seed) for seed in range(16)], own) < 0.12


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gpt2", {}), ("gemma2", {"final_logit_softcapping": 8.0}), ("bert", {}), ("bamba", {})],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_default_estimates_the_models_own_loss(name, settings, sparse):
    assert_estimates(build_large(name, **settings), {"sparse": sparse})


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_default_estimates_it_under_an_adapter(adapter):
    model = adapted(build_large("phi"), adapter)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    assert_estimates(model, {})


def test_hard_negatives_estimate_it_too():
    sampler = fewmax.samplers.HardNegatives(fewmax.samplers.Uniform(LARGE, 8))
    assert_estimates(adapted(build_large("phi"), "DoRA on the head"), {"sampler": sampler})


@pytest.mark.parametrize("softcap", [None, 6.0])
def test_a_screened_log_z_with_an_adapter_and_masked_classes(softcap):
    torch.manual_seed(0)
    shapes = [(4, 90, 16), (4, 90, 2), (LARGE, 16), (LARGE, 2), (LARGE,)]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    bias = leaves[4].masked_fill(torch.arange(LARGE) < 100, -1e9)
    logits = Logits(hidden=tuple(leaves[:2]), weights=tuple(leaves[2:4]), bias=bias).mul(0.8)
    logits = logits if softcap is None else logits.div(softcap).tanh().mul(softcap)

    def z_loss(log_z):
        assert log_z.shape == (4, 90, 1)
        grads = torch.autograd.grad(log_z.square().sum(), leaves, retain_graph=True)
        return dict(enumerate(grads)) | {"loss": log_z.mean()}

    draws = [z_loss(Objective().logsumexp(logits, -1, keepdim=True)) for _ in range(16)]
    assert_unbiased(draws, z_loss(logits.compute().logsumexp(-1, keepdim=True)))


def test_screened_label_smoothing():
    torch.manual_seed(0)
    logits = Logits(hidden=(torch.randn(2000, 16),), weights=(torch.randn(LARGE, 16) / 2,))
    labels = logits.compute().argmax(1)
    exact = torch.nn.functional.cross_entropy(logits.compute(), labels, label_smoothing=0.1)
    found = Objective().cross_entropy(logits, labels, label_smoothing=0.1)
    assert found.item() == pytest.approx(exact.item(), abs=0.02)


def fixed_logits(log_p, count):
    return Logits(hidden=(torch.ones(count, 1),), weights=(log_p[:, None],))


def test_the_shared_draw_has_the_q_that_it_reports():
    torch.manual_seed(0)
    log_p, every = torch.arange(1.0, 21)[torch.randperm(20)].log() * -2, torch.arange(20)
    draws = [noise.draw(fixed_logits(log_p, 20), every, 6) for _ in range(500)]
    q = draws[0].target_log_q.exp()
    assert q.sum().item() == pytest.approx(6, rel=1e-5)
    assert q[log_p.argmax()] == q.max() == 1
    assert all(each.log_q.equal(each.target_log_q[each.ids]) for each in draws)
    counts = torch.cat([each.ids for each in draws]).bincount()
    assert ((counts - 500 * q).abs() <= 4 * (500 * q).sqrt()).all()
    # A target replaces each stratum's candidate as often as that stratum draws it.
    drawn, replaced = torch.zeros(20, 6), torch.zeros(20, 6)
    for each in draws:
        drawn[each.ids, torch.arange(6)] += 1
        replaced[every, each.replaces] += q
    assert ((drawn - replaced).abs() <= 5 * replaced.sqrt() + 1).all()


def test_an_overflow_still_gives_a_draw():
    drawn = noise.draw(fixed_logits(torch.full((20,), torch.inf), 4), torch.arange(4), 5)
    assert drawn.log_q.exp().tolist() == pytest.approx([0.25] * 5)


def test_the_shared_draws_loss_has_its_optimum_at_the_true_probabilities():
    """Each class is a label once, weighted by its true probability, under many draws."""
    torch.manual_seed(0)
    truth = (-1.5 * torch.arange(1.0, 13).log()).softmax(0)

    def z_scores(log_p):
        grads = []
        for _ in range(300):
            scores = log_p.clone().requires_grad_()
            inputs = fixed_logits(scores, 12), torch.arange(12)
            (Objective(4).cross_entropy(*inputs, reduction="none") @ truth).backward()
            grads.append(scores.grad)
        return torch.stack(grads).mean(0) / torch.stack(grads).std(0) * 300**0.5

    assert z_scores(truth.log()).abs().max() < 3.5 < z_scores(0.9 * truth.log()).abs().max()
