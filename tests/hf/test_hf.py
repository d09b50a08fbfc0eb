"""`fewmax.hf.patch` gives a model's own loss at k = V or refuses, and changes nothing else."""

import copy
import inspect
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hf_models import MODELS, V, assert_same, batch, build, is_sampled, step, transformers
from marks import slow_where
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fewmax import hf, samplers
from fewmax.hf.logits import Logits

pytestmark = pytest.mark.filterwarnings("error:fewmax")


@pytest.mark.parametrize("name", MODELS)
def test_every_class_gives_the_models_own_loss_and_gradients(name):
    model, inputs = build(name), batch(name)
    own = step(model, inputs)
    for sparse in (False, True):
        assert_same(step(hf.patch(model, V, sparse=sparse), inputs), own)
        assert is_sampled(model, **inputs)
    assert step(hf.patch(model, 8), inputs)["loss"] != own["loss"]
    assert_same(step(hf.patch(model), inputs), own)  # too few classes to screen


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("name", ["gemma2", "bert", "bart", "bamba"])
@pytest.mark.parametrize("num_samples", [None, 64])
def test_the_full_logits_are_never_built(name, num_samples):
    model, ids = build(name, vocab_size=8000), torch.randint(2, 8000, (8, 32))
    sizes = []
    for change in (hf.unpatch, lambda model: hf.patch(model, num_samples)):
        change(model)
        with Sizes() as seen:
            model(ids, labels=ids).loss.backward()
        sizes.append(seen.largest)
    assert sizes[0] == 8 * 32 * 8000 >= 8 * sizes[1]


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": batch()["labels"]},
        {"ignore_index": 1, "labels": batch()["input_ids"]},
        {"return_dict": False},
        {"logits_to_keep": 4, "labels": batch()["labels"][:, :4]},
    ],
    ids=lambda more: next(iter(more)),
)
def test_arguments_of_the_models_loss(more):
    model, inputs = build("llama"), batch() | more
    own = step(model, inputs)
    assert_same(step(hf.patch(model, V), inputs), own)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = build("gpt2", use_cache=False)
    own = step(model, batch())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(hf.patch(model, V), batch()), own)


@pytest.mark.parametrize("name", ["gemma2", "bert"])
@pytest.mark.parametrize(
    "how", slow_where(["cast first", "cast later", "autocast"], lambda how: how != "autocast")
)
def test_bfloat16_is_as_near_to_float32_as_the_models_own(name, how):
    def error(model):
        with torch.autocast("cpu", enabled=how == "autocast"):
            result = step(model, batch())
        assert all(p.grad.dtype == p.dtype for p in model.parameters())
        return sum((result[key] - exact[key]).square().sum() for key in exact).sqrt()

    model = build(name, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    exact, dtype = step(model, batch()), torch.float32 if how == "autocast" else torch.bfloat16
    limit = 1.5 * error(copy.deepcopy(model).to(dtype))
    hf.patch(model.to(dtype) if how == "cast first" else model, V).to(dtype)
    assert error(model) < limit
    assert is_sampled(hf.patch(model, 16))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bart"])
def test_a_resize_after_patching(name):
    model = hf.patch(build(name), 200)
    model.resize_token_embeddings(V + 20, mean_resizing=False)
    inputs = batch(size=V + 20)
    assert inputs["labels"].max() >= V
    patched = step(model, inputs)
    assert_same(patched, step(hf.unpatch(model), inputs))


def test_counts_grow_with_the_vocabulary():
    model = hf.patch(build("llama"), 8, counts=torch.ones(V))
    model.resize_token_embeddings(4 * V, mean_resizing=False)
    assert step(model, batch())["lm_head.weight"][V:].any()


@pytest.mark.parametrize("options", [{}, {"num_samples": V}])
def test_fewer_tokens_after_patching(options):
    model = hf.patch(build("llama"), **options)
    model.resize_token_embeddings(V - 20)
    patched = step(model, batch(size=V - 20))
    assert_same(patched, step(hf.unpatch(model), batch(size=V - 20)))


def test_counts_for_more_tokens_than_are_left_ask_for_a_new_patch():
    model = hf.patch(build("llama"), 8, counts=torch.ones(V))
    model.resize_token_embeddings(V - 20)
    with pytest.raises(ValueError, match=f"for {V} tokens, and now has {V - 20}.*patch again"):
        step(model, batch(size=V - 20))
    assert is_sampled(hf.patch(model, 8, counts=torch.ones(V - 20)), **batch(size=V - 20))


@pytest.mark.parametrize("num_samples", [None, 8])
def test_a_batch_without_labels_to_learn_gives_zero(num_samples):
    inputs = batch() | {"labels": torch.full((3, 10), -100)}
    result = step(hf.patch(build("bert"), num_samples), inputs)
    assert "cls.predictions.bias" in result
    assert not any(value.any() for value in result.values())


def test_a_label_out_of_range_is_named():
    with pytest.raises(IndexError, match=f"label {V} is out of range"):
        hf.patch(build("gpt2"), 8)(**batch() | {"labels": torch.full((3, 10), V)})


def test_eval_mode_generate_and_saved_files_are_the_models_own(tmp_path):
    own, model = build("gpt2"), hf.patch(build("gpt2"), 8, counts=torch.ones(V))
    for name, each in {"own": own, "patched": model}.items():
        each.eval().save_pretrained(tmp_path / name)
    files = [{p.name: p.read_bytes() for p in folder.iterdir()} for folder in tmp_path.iterdir()]
    assert files[0] == files[1]
    assert list(model.state_dict()) == list(own.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(own.forward)
    assert model(**batch()).logits.equal(own(**batch()).logits)
    prompt = {"input_ids": batch()["input_ids"][:1], "max_new_tokens": 4}
    assert model.generate(**prompt).equal(own.generate(**prompt))
    assert model.train().generate(**prompt).shape[1] > 10


def test_labels_by_position():
    model, inputs = hf.patch(build("bert"), 8), batch()
    names = list(inspect.signature(model.forward).parameters)
    assert model(*map(inputs.get, names[: names.index("labels") + 1])).logits is None


def test_patching_twice_and_undoing():
    model = build("gpt2")
    attributes, own = set(vars(model)), step(model, batch())
    hf.patch(hf.patch(model, 8, sparse=True), V)
    assert_same(step(model, batch()), own)
    assert not model.lm_head.weight.grad.is_sparse
    hf.unpatch(hf.unpatch(hf.patch(model, 8, sparse=True)))
    assert set(vars(model)) == attributes
    assert not is_sampled(model)
    assert_same(step(model, batch()), own, 0)
    assert not model.lm_head.weight.grad.is_sparse


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_on_its_own(clone):
    model = hf.patch(build("gpt2"), counts=torch.ones(V), num_samples=8, sparse=True)
    expected = step(model, batch())
    model.zero_grad()
    twin = clone(model)
    assert_same(step(twin, batch()), expected, 0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not is_sampled(hf.unpatch(twin))
    assert is_sampled(model)
    step(model, batch())
    assert model.transformer.wte.weight.grad.is_sparse


def test_a_copy_of_the_body_alone_is_an_ordinary_model():
    body = copy.deepcopy(hf.patch(build("gpt2"), sparse=True).base_model)
    body(batch()["input_ids"])[0].sum().backward()
    assert not body.wte.weight.grad.is_sparse


def test_a_pickle_of_the_default_patch_opens():
    model = pickle.loads((Path(__file__).parents[1] / "samples/hf-patched-2.pickle").read_bytes())
    with pytest.raises(ValueError, match="without its sampled loss"):
        model(batch()["input_ids"], None)[0].sum().backward()
    patched = step(model, batch())
    assert model(**batch())[1] is None
    assert_same(step(hf.unpatch(model), batch()), patched)


def test_what_release_0_1_pickled_opens():
    """Patched with `num_samples=V, sparse=True`, and with counts for k = V."""
    for model in pickle.loads(
        (Path(__file__).parents[1] / "samples/hf-patched-1.pickle").read_bytes()
    ):
        patched, is_sparse = step(model, batch()), model.head.weight.grad.is_sparse
        assert model(**batch())[1] is None
        assert model.table.weight.grad.is_sparse == is_sparse == (model.forward.objective.sparse)
        assert_same(step(hf.patch(copy.deepcopy(model), example=batch()), batch()), patched)
        assert_same(step(hf.unpatch(model), batch()), patched)
        assert not model.table.weight.grad.is_sparse


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "bart"])
def test_sparse_tables_get_only_their_rows(name):
    model = hf.patch(build(name), 8, sparse=True)
    model(**batch()).loss.backward()
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        assert layer.weight.grad.coalesce().indices().numel() < V / 2


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_gradients_are_dense_by_default_with_or_without_a_lookup(name):
    model = hf.patch(build(name), 8)
    for inputs in (batch(), {"inputs_embeds": torch.randn(3, 10, 16), "labels": batch()["labels"]}):
        step(model, inputs)
        assert not any(p.grad is not None and p.grad.is_sparse for p in model.parameters())


def test_a_sampler_gives_the_candidates_and_sees_only_real_labels():
    sampler = samplers.Online(V, 8)
    model = hf.patch(build("llama"), sampler=sampler)
    assert int(sampler._seen) == 0  # the self-check does not teach it
    model.lm_head.weight.data.zero_()
    # All scores are equal, and its first draw is uniform.
    assert model(**batch()).loss.item() == pytest.approx(np.log(9))
    assert int(sampler._seen) == (batch()["labels"][:, 1:] != -100).sum()


def test_replicas_for_data_parallel_are_refused():
    model = hf.patch(build("gpt2"), 8)
    assert "module._replicate_for_data_parallel()" in inspect.getsource(torch.nn.parallel.replicate)
    with pytest.raises(ValueError, match="launch with torchrun"):
        model._replicate_for_data_parallel()
    assert hf.unpatch(model)._replicate_for_data_parallel() is not model


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_samples": 0}, ValueError, "at least 1"),
        ({"num_samples": 1}, ValueError, "at least 2"),
        ({"counts": torch.ones(V - 1)}, ValueError, f"counts has {V - 1} classes.*{V} logits"),
        ({"sampler": samplers.Uniform(5, 2)}, ValueError, "the sampler has 5 classes"),
        ({"sampler": samplers.Uniform(V, 2), "num_samples": 3}, ValueError, "pass it alone"),
        ({"sampler": "uniform"}, TypeError, "fewmax.samplers"),
        ({"example": {"input_ids": batch()["input_ids"]}}, ValueError, "no loss"),
    ],
)
def test_bad_arguments_leave_the_model_alone(options, error, message):
    model = build("gpt2")
    with pytest.raises(error, match=message):
        hf.patch(model, **options)
    assert "forward" not in vars(model)


def test_what_is_no_language_model_is_refused():
    config = build("bert").config
    for model, message in [
        (torch.nn.Linear(2, 2), "holds 0 Hugging Face models"),
        (torch.nn.ModuleList([build("gpt2"), build("gpt2")]), "holds 2"),
        (transformers.BertModel(config), "no loss"),
        (transformers.BertForSequenceClassification(config), "fails on a small input"),
        (build("gpt2").to("meta"), "meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            hf.patch(model)


def test_a_model_that_needs_more_inputs_takes_an_example():
    model = transformers.BertForPreTraining(build("bert").config)
    inputs = batch() | {"next_sentence_label": torch.tensor([0, 1, 0])}
    own = step(model, inputs)
    with pytest.raises(ValueError, match=r"no loss.*example="):
        hf.patch(model)
    assert_same(step(hf.patch(model, V, example=inputs), inputs), own)
    assert model(**inputs).prediction_logits is None


class Custom(transformers.GPT2LMHeadModel):
    """A model that nobody listed. Its logits are as tiny as any new model's."""

    def __init__(self, to_loss):
        torch.manual_seed(0)
        super().__init__(build("gpt2").config)
        self.to_loss = to_loss
        self.offsets = torch.nn.Parameter(torch.randn(V))
        self.temperature = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm_head(self.transformer(input_ids, attention_mask=attention_mask)[0])
        return self.to_loss(self, logits, labels), logits


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **options)


class Cap(torch.autograd.Function):
    """Autograd does not show this function's backward pass to the patch."""

    forward = staticmethod(lambda _, logits: 30 * (logits / 30).tanh())
    backward = staticmethod(lambda _, grad: grad)


SERVED = {
    "a bias under a cap": lambda m, x, y: entropy(0.1 * torch.tanh((x + m.offsets) / 0.2), y),
    "a learned scale": lambda m, x, y: entropy(m.offsets + x / m.temperature, y),
    "in place": lambda m, x, y: entropy(x.mul_(3).add_(m.offsets), y),
    "a slice of the classes": lambda m, x, y: entropy(x[..., :50], y.clamp(max=49)),
    "a shift": lambda m, x, y: entropy(x[:, :-1].contiguous(), y[:, 1:]),
    "a mask": lambda m, x, y: F.cross_entropy(x[y >= 0], y[y >= 0], reduction="sum"),
    "classes second": lambda m, x, y: F.cross_entropy(x.transpose(1, 2), y),
    "log_softmax": lambda m, x, y: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten()),
    "weighted tokens": lambda m, x, y: (entropy(x, y, reduction="none") * y.flatten()).mean(),
    "label smoothing": lambda m, x, y: entropy(x, y, label_smoothing=0.1),
    "a z-loss": lambda m, x, y: entropy(x, y) + x.logsumexp(-1).square().mean(),
}
REFUSED = {
    "`clamp`": lambda m, x, y: entropy(x.clamp(-30, 30), y),
    "`sigmoid`": lambda m, x, y: entropy(30 * x.sigmoid(), y),
    "`add`": lambda m, x, y: entropy(x.tanh() + m.offsets, y),
    "`setitem`": lambda m, x, y: x.__setitem__((..., 0), 5) or entropy(x, y),
    "`square`": lambda m, x, y: entropy(x, y) + m.training * x.square().mean(),
    "`cross_entropy`": lambda m, x, y: entropy(x, y, weight=torch.ones(V)),
    "`div`": lambda m, x, y: entropy(Cap.apply(x), y),
    "the loss is": lambda m, x, y: entropy((x[:], x.mul_(1.01))[0], y),  # a view, then a write
}


@pytest.mark.parametrize("name", SERVED)
def test_a_model_of_ones_own(name):
    model = Custom(SERVED[name])
    own = step(model, batch())
    assert_same(step(hf.patch(model, V), batch()), own)
    assert model(**batch())[1] is None


def state_of(model):
    """All that a check could disturb."""
    tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
    return (
        [(id(each), each.requires_grad, each.tolist()) for each in tensors if each is not None],
        [(type(m), m.training, set(vars(m)), len(m._forward_hooks)) for m in model.modules()],
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (model.config.to_dict(), torch.is_grad_enabled()),
    )


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_says_why_and_leaves_the_model_as_it_was(reason):
    model = Custom(REFUSED[reason]).eval()
    before = state_of(model)
    with pytest.raises(ValueError, match=f"cannot patch this Custom: .*{reason}"):
        hf.patch(model)
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda self: self, "the loss is"),
        (lambda self: tanh(self.on_hidden(lambda h: 1.01 * h - 0.01 * h.detach())), "gradient"),
    ],
)
def test_the_check_finds_a_wrong_cap_on_tiny_logits(monkeypatch, mistake, message):
    model = Custom(lambda m, x, y: entropy(50 * (x / 50).tanh(), y))
    assert model(**batch())[1].abs().max() < 1
    monkeypatch.setattr(Logits, "tanh", mistake)
    with pytest.raises(ValueError, match=message):
        hf.patch(model)


tanh = Logits.tanh


def test_the_check_undoes_what_a_forward_pass_changes():
    def restless(model, logits, labels):
        model.calls += 1
        model.config.seen, model.cache = True, logits
        return entropy(logits, labels) + random.random() + np.random.rand() + torch.rand(())

    model = Custom(restless)
    model.register_buffer("calls", torch.zeros(()))
    step(model, batch())
    del model.config.seen, model.cache
    model.transformer.h.eval()
    with torch.inference_mode():
        before = state_of(model)
        hf.patch(model)
        assert state_of(hf.unpatch(model)) == before


def test_a_model_that_rescales_its_weights_by_its_mode():
    model = build("rwkv", num_hidden_layers=2, rescale_every=1).eval()
    before = model(**batch()).logits
    assert hf.patch(model)(**batch()).logits.equal(before)


def test_a_change_after_patching_costs_the_full_logits_and_stays_right():
    model = hf.patch(build("gpt2"), 8)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.clamp(-1, 1))
    with pytest.warns(UserWarning, match="full logits: it applies `clamp`"):
        patched = step(model, batch())
    assert_same(patched, step(hf.unpatch(model), batch()))


def test_an_error_in_the_output_layer_leaves_no_trace():
    model = hf.patch(build("gpt2"), 8)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(**batch())
    assert type(F.linear(torch.ones(2), torch.ones(2, 2))) is torch.Tensor
    assert is_sampled(model)


@pytest.mark.slow
def test_a_compiled_model():
    model = hf.patch(build("gpt2"), V)
    expected = step(model, batch())
    whole = copy.deepcopy(model)
    whole.compile(backend="eager")
    with pytest.warns(UserWarning, match="compile its body instead"):
        assert_same(step(whole, batch()), expected)
    graphs = []
    model.base_model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(step(model, batch()), expected)
    assert graphs


@pytest.mark.slow
def test_importing_needs_no_transformers():
    code = "import sys, fewmax.hf; assert not {'transformers', 'peft'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
