"""A patched model under TRL's trainers, against the same trainers on an unpatched one."""

import pytest
import torch
from hf_models import LARGE, V, build, build_large, transformers

import fewmax
from fewmax import hf
from fewmax.hf import trl_head

trl, datasets, peft, accelerate, tokenizers = map(
    pytest.importorskip, ("trl", "datasets", "peft", "accelerate", "tokenizers")
)
pytestmark = pytest.mark.filterwarnings("error:fewmax")
SETTINGS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
SETTINGS |= {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "adam_epsilon": 1e-4}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(V)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w1", pad_token="w1"
    )


def fine_tuner(model, folder, kind=trl.SFTTrainer, more=None, **settings):
    """The texts differ in length. Every other label is the model's own first choice."""
    size = model.config.vocab_size
    ids = torch.randint(2, size, (8, 48), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        labels = model.eval()(ids).logits.argmax(2).roll(1, 1).where(ids % 2 == 0, ids)
    columns = {"input_ids": ids, "labels": labels}
    rows = datasets.Dataset.from_dict(
        {name: [row[i:].tolist() for i, row in enumerate(part)] for name, part in columns.items()}
    )
    config = trl.SFTConfig(folder, **SETTINGS | settings)
    return kind(model, config, None, rows, rows, tokenizer(), **more or {})


def first_log(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def assert_same_metrics(found, expected, tolerance):
    for name in ("loss", "entropy", "mean_token_accuracy"):
        assert found[name] == pytest.approx(expected[name], abs=tolerance), name


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi", {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}),
        ("gemma2", {"loss_type": "dft"}),
        ("granite", {}),
        ("mixtral", {}),
    ],
)
def test_every_class_takes_the_unpatched_steps(tmp_path, name, settings):
    own, patched = build(name), hf.patch(build(name), V)
    logs = [first_log(fine_tuner(model, tmp_path, **settings)) for model in (patched, own)]
    assert_same_metrics(*logs, 1e-3)
    torch.testing.assert_close(patched.state_dict(), own.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["default", "LoRA", "bfloat16", "patched last", "a flat model"])
def test_the_default_is_screened_and_logs_the_models_own_figures(tmp_path, case):
    more = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])}
    logs, losses = [], []
    for change in (hf.patch, hf.unpatch):
        model = build_large("llama")
        model.lm_head.weight.data *= 0.02 if case == "a flat model" else 1
        torch.manual_seed(0)
        trainer = fine_tuner(
            model if case == "patched last" else change(model),
            tmp_path,
            more=more if case == "LoRA" else None,
            bf16=case == "bfloat16",
        )
        if case == "patched last":
            change(trainer.model)
        losses.append(trainer.evaluate()["eval_loss"])
        trainer.train()
        logs.append(next(log for log in trainer.state.log_history if "loss" in log))
    assert losses[0] == losses[1]
    assert_same_metrics(*logs, 0.02)
    assert logs[0]["grad_norm"] == pytest.approx(logs[1]["grad_norm"], rel=0.05)
    assert logs[0]["grad_norm"] != pytest.approx(logs[1]["grad_norm"], rel=1e-6)


def test_a_label_that_only_beats_the_candidates_is_not_counted_as_first(tmp_path):
    """A flat model's second choice beats almost every draw."""
    model = build_large("llama")
    model.lm_head.weight.data *= 0.02
    ids = torch.randint(2, LARGE, (8, 48))
    labels = model(ids).logits.topk(2).indices[..., 1].roll(1, 1)
    trl.trainer.add_fused_lm_head(hf.patch(model), outputs=tuple(trl_head.SFT_OUTPUTS))
    assert not model(ids, labels=labels, fused_lm_head=True).is_top1.any()


def test_a_shared_draw_and_sparse_tables(tmp_path):
    own, model = build_large("llama"), hf.patch(build_large("llama"), 64, sparse=True)
    optimizer = fewmax.optim.AdamW(model.parameters())
    layouts = []
    for table in (model.lm_head, model.model.embed_tokens):
        table.weight.register_hook(lambda grad: layouts.append(grad.layout))
    found = first_log(fine_tuner(model, tmp_path, more={"optimizers": (optimizer, None)}))
    expected = first_log(fine_tuner(own, tmp_path))
    assert layouts == [torch.sparse_coo] * 4
    assert found["loss"] < expected["loss"] - 0.1
    assert_same_metrics(found | {"loss": expected["loss"]}, expected, 0.02)


def test_unpatching_and_patching_again_under_the_trainers_forward(tmp_path):
    own, model = build("llama"), hf.patch(build("llama"), 8)
    trainer = fine_tuner(model, tmp_path)
    hf.unpatch(hf.patch(model, 4))
    assert first_log(trainer) == first_log(fine_tuner(own, tmp_path))


def test_another_model_keeps_trls_own_loss(tmp_path):
    expected = first_log(fine_tuner(build("llama"), tmp_path))
    bystander, trainer = hf.patch(build("llama"), 8), fine_tuner(build("llama"), tmp_path)
    bystander.base_model(torch.ones(1, 2, dtype=torch.long))
    assert first_log(trainer) == expected
    assert "apply" not in vars(trl.kernels.ChunkedLogProbFunction)


def test_a_preference_trainer_is_refused_also_after_fine_tuning(tmp_path):
    model = hf.patch(build("llama"))
    fine_tuner(model, tmp_path).train()
    rows = datasets.Dataset.from_list([{"prompt": "w2 w3", "chosen": " w4", "rejected": " w5"}] * 8)
    config = trl.DPOConfig(tmp_path, **SETTINGS)
    trainer = trl.DPOTrainer(
        model, build("llama"), args=config, train_dataset=rows, processing_class=tokenizer()
    )
    with pytest.raises(ValueError, match=r"TRL's other trainers.*unpatch"):
        trainer.train()
    hf.unpatch(model)
    trainer.train()


def test_a_release_of_trl_with_other_arguments_is_refused(tmp_path, monkeypatch):
    function = trl.kernels.ChunkedLogProbFunction
    forward = function.forward
    monkeypatch.setattr(function, "forward", staticmethod(lambda ctx, *args: forward(ctx, *args)))
    with pytest.raises(ValueError, match="without its sampled loss"):
        fine_tuner(hf.patch(build("llama")), tmp_path).train()


def test_a_loss_on_the_estimated_entropy_is_refused(tmp_path):
    class Exploring(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs, fused_lm_head=True)
            return output.loss - output.entropy.mean()

    with pytest.raises(ValueError, match="uses the entropy"):
        fine_tuner(hf.patch(build("llama")), tmp_path, Exploring).train()
