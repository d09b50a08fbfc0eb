"""Patch every language model of `transformers` that can be built tiny, and compare it with itself.

    python -m benchmarks.hugging_face.architectures [KIND or MODEL_TYPE ...]

At k = V, the loss and every parameter's gradient must be the unpatched model's to 1e-4, on a padded
batch with ignored labels, dropout, and weights large enough for a cap to matter.
"""

import collections
import contextlib
import copy
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

import fewmax.hf

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,  # on text alone
}
VOCABULARY, MAX_PARAMETERS = 211, 20_000_000
# A setting whose name ends so gets this value, if it has a larger one.
SIZES = {
    ("vocab_size", "vocab_size_per_layer_input"): VOCABULARY,
    ("head_dim", "d_kv", "d_head", "head_size", "kv_channels", "_lora_rank", "rotary_dim"): 16,
    ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "emb_dim"): 64,
    ("lru_width", "embedding_dim", "hidden_dim", "bottleneck_size"): 64,
    ("intermediate_size", "intermediate_size_mlp", "ffn_dim", "d_ff", "dff", "d_inner"): 48,
    ("heads", "n_head"): 4,
    ("experts",): 4,
    ("experts_per_tok", "top_k", "topk"): 2,
    ("n_group", "topk_group", "n_groups", "first_k_dense_replace"): 1,
    ("state_size", "d_state", "chunk_size"): 16,
}
DEPTHS = {("layers", "n_layer", "depth"): 2}


def shrunk(settings: dict[str, Any], sizes: dict[tuple[str, ...], int]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            changes[name] = shrunk(value, sizes) | {"model_type": value["model_type"]}
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            changes[name] = value if value < 100 else 100 + value % 100
        elif type(value) is int:
            for endings, size in sizes.items():
                if name.endswith(endings) and name not in changes:
                    changes[name] = min(value, size)
    return changes


def variants(model_type: str) -> Iterator[dict[str, Any]]:
    """Settings to try in turn: some families tie their sizes to each other."""
    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    latent = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "qk_head_dim": 16, "head_dim": 8}
    ssm = {"num_heads": 8, "mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_head": 16}
    missing = {
        "head_dim": 16,
        "num_key_value_heads": 4,
        "pad_token_id": 0,
        "vocab_size": VOCABULARY,
    }
    missing |= {"num_experts_per_tok": 2, "num_experts": 4, "n_routed_experts": 4}
    missing = {name: value for name, value in missing.items() if defaults.get(name, 0) is None}
    missing |= {"decoder_start_token_id": 0} if defaults.get("is_encoder_decoder") else {}
    routed = {"output_router_logits": True} if "output_router_logits" in defaults else {}
    for sizes in (SIZES | DEPTHS, SIZES):
        for tied in ({}, latent, ssm | {"mamba_d_ssm": 128}):
            known = {name: value for name, value in tied.items() if name in defaults}
            if known or not tied:
                yield shrunk(defaults, sizes) | missing | known | routed


def batch(kind: str) -> dict[str, Tensor]:
    ids, mask = torch.randint(5, 100, (3, 12)), torch.ones(3, 12, dtype=torch.long)
    mask[1, 8:] = 0
    labels = torch.randint(5, 100, ids.shape).masked_fill(mask == 0, -100)
    labels[torch.rand(ids.shape) < (0.7 if kind == "masked" else 0.1)] = -100
    labels[:, 0] = 7
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def loss_and_gradients(model: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(**copy.deepcopy(inputs)).loss
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    grads = {name: grad for name, grad in grads.items() if grad.numel()}
    return {"loss": loss.detach()} | grads


def build(kind: str, model_type: str) -> tuple[nn.Module, dict[str, Tensor], dict[str, Tensor]]:
    """The first variant that trains, with its batch and its results."""
    model_class = getattr(transformers, KINDS[kind][model_type])
    for settings in variants(model_type):
        with contextlib.suppress(Exception):
            config = transformers.AutoConfig.for_model(model_type, **settings)
            config.use_cache = False
            with torch.device("meta"):
                if model_class(config).num_parameters() > MAX_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model, inputs = model_class(config).train(), batch(kind)
            for tensor in model.state_dict().values():
                if tensor.is_floating_point() and VOCABULARY in tensor.shape:
                    tensor.normal_(0, 0.7)
            try:
                model(**copy.deepcopy(inputs))  # a first call may also change the model
            except Exception:
                inputs["decoder_input_ids"] = inputs["input_ids"]
            return model, inputs, loss_and_gradients(model, inputs)
    raise LookupError


def verdict(kind: str, model_type: str) -> tuple[str, str]:
    try:
        model, inputs, own = build(kind, model_type)
    except Exception:
        return "not built", ""
    if not all(each.isfinite().all() for each in own.values()):
        return "not built", "its own loss or gradients are not finite"
    try:
        fewmax.hf.patch(model, num_samples=10**6)
    except ValueError as error:
        return "refused", str(error)
    try:
        patched = loss_and_gradients(model, inputs)
    except Exception as error:
        return "FAILED", repr(error)
    loss_error = float(abs(patched.pop("loss") / own.pop("loss") - 1))
    largest = max(grad.abs().max() for grad in own.values())
    error = max(float((patched[name] - own[name]).abs().max() / largest) for name in own)
    is_equal = patched.keys() == own.keys() and max(loss_error, error) <= 1e-4
    return "equal" if is_equal else "DIFFERENT", f"loss {loss_error:.0e}, gradients {error:.0e}"


def main() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "fewmax")  # that it built the full logits after all
    totals: collections.Counter[tuple[str, str]] = collections.Counter()
    for kind, names in KINDS.items():
        for model_type in names:
            if {kind, model_type} & set(sys.argv[1:] or KINDS):
                result, detail = verdict(kind, model_type)
                totals[kind, result] += 1
                print(kind, model_type, result, detail, flush=True)
    for (kind, result), count in sorted(totals.items()):
        print(f"{kind}: {count} {result}")


if __name__ == "__main__":
    main()
