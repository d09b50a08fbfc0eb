"""Tiny Hugging Face models, and what the tests of `fewmax.hf` do with them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

transformers = pytest.importorskip("transformers")

V = 97
LARGE = 6701  # with `long_batch`, enough classes to be screened
CAUSAL = transformers.AutoModelForCausalLM
MASKED = transformers.AutoModelForMaskedLM
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = SIZES | {"intermediate_size": 24}
LLAMA = BERT | {"num_key_value_heads": 2, "head_dim": 8}
BART = {"d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BAMBA = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4, "attn_layer_indices": [0]}
WHISPER = {"max_source_positions": 4, "decoder_start_token_id": 0}
# Each is here for what it does between its output layer and its loss.
MODELS = {
    "gpt2": (CAUSAL, SIZES),  # tied
    "llama": (CAUSAL, LLAMA),  # untied
    "phi": (CAUSAL, LLAMA),  # a bias
    "cohere": (CAUSAL, LLAMA),  # a factor
    "granite": (CAUSAL, LLAMA | {"logits_scaling": 8.0}),  # a divisor
    "gemma2": (CAUSAL, LLAMA),  # a cap
    "mixtral": (CAUSAL, LLAMA | {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "bamba": (CAUSAL, LLAMA | BAMBA | {"z_loss_coefficient": 0.1}),
    "bert": (MASKED, BERT),  # a transform and a bias
    "xlm-roberta": (MASKED, BERT),
    "esm": (MASKED, BERT),  # a bias outside the layer
    "deberta-v2": (MASKED, BERT | {"legacy": False}),  # `matmul` with the embedding
    "mobilebert": (MASKED, BERT | {"embedding_size": 8, "intra_bottleneck_size": 8}),  # joined
    "bart": (SEQ2SEQ, BART),  # a bias in a buffer
    "t5": (SEQ2SEQ, T5),  # scaled hidden states
    "whisper": (transformers.AutoModelForSpeechSeq2Seq, BART | WHISPER),
}


def build(name, **settings):
    """In train mode, with logits that are large enough for a cap to matter."""
    torch.manual_seed(0)
    kind, sizes = MODELS.get(name, (CAUSAL, SIZES))
    ends = {"pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1, "vocab_size": V}
    config = transformers.AutoConfig.for_model(name, **ends | sizes | settings)
    model = kind.from_config(config).train()
    for tensor in model.state_dict().values():
        if config.vocab_size in tensor.shape:
            tensor.normal_(0, 2)
    return model


def batch(name="", size=V):
    """With padding and ignored labels. The pad id is a label too, as an end token is."""
    generator = torch.Generator().manual_seed(1)
    ids, labels = torch.randint(2, size, (2, 3, 10), generator=generator)
    mask = torch.arange(10) < torch.tensor([[10], [7], [4]])
    labels = labels.masked_fill(~mask, -100)
    labels[0, 3], labels[0, 9] = -100, 1
    if name == "whisper":
        return {"input_features": torch.randn(3, 80, 8, generator=generator), "labels": labels}
    return {"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long(), "labels": labels}


def long_batch():
    ids, labels = torch.randint(2, LARGE, (2, 8, 40), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": labels.masked_fill(labels % 9 == 0, -100)}


def build_large(name, **settings):
    """Without dropout, and with predictions about as peaked as a trained model's."""
    model = build(name, vocab_size=LARGE, **settings)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    for tensor in {t.data_ptr(): t for t in model.state_dict().values()}.values():
        if LARGE in tensor.shape:
            tensor /= 2
    return model


def step(model, inputs, seed=2):
    """The loss and the dense gradients, by name, under the same dropout each time."""
    torch.manual_seed(seed)
    model.zero_grad()
    loss = model(**inputs)[0]
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach()} | {name: grad.to_dense() for name, grad in grads.items()}


def assert_same(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    assert actual["loss"].item() == pytest.approx(expected["loss"].item(), rel=tolerance)
    largest = max(value.abs().max() for name, value in expected.items() if name != "loss")
    for name in expected.keys() - {"loss"}:
        assert (actual[name] - expected[name]).abs().max() <= tolerance * largest, name


def is_sampled(model, **inputs):
    return model(**inputs or batch()).logits is None


def error_of(actual, expected):
    """Of all the gradients together, as a share of their norm."""
    names = expected.keys() - {"loss"}
    squares = sum((actual[name] - expected[name]).square().sum() for name in names)
    return (squares / sum(expected[name].square().sum() for name in names)).sqrt().item()


class Bigram(nn.Module):
    """The model of samples/hf-patched-*.pickle, which no release of transformers can outdate."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(V, 4), nn.Linear(4, V)

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.table(input_ids))
        if labels is None:
            return (logits,)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits
