"""How near the patched loss and its gradient are to the exact ones, on a pretrained model.

    python -m benchmarks.hugging_face.gradients HuggingFaceTB/SmolLM2-135M wiki.valid.tokens

The gradient is that of the last hidden states of 1,024 tokens. Its error is the root mean square
over the draws, as a share of the exact gradient's norm, and its bias is what averaging draws would
leave of that. In bfloat16, the exact figures are those of the rounded inputs.
"""

import argparse
import time
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from benchmarks.common import describe_machine, print_table, spare_peers_page_faults
from fewmax import samplers
from fewmax.hf.logits import Logits
from fewmax.hf.objective import Objective

SEQUENCES, LENGTH, DRAWS, SHARED = 4, 256, 6, 4096


def measure(
    objective: Objective | None, hidden: Tensor, weight: Tensor, labels: Tensor
) -> tuple[float, Tensor, float]:
    """The mean loss, the gradient of the sum, and CPU seconds. None is the exact loss."""
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    start = time.process_time()
    if objective is None:
        loss = F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="sum")
    else:
        logits = Logits(hidden=(hidden,), weights=(weight,))
        loss = objective.cross_entropy(logits, labels, reduction="sum")
    loss.backward()
    return loss.item() / len(labels), hidden.grad.float(), time.process_time() - start


def compare(runs: list[tuple[float, Tensor, float]], loss: float, exact: Tensor) -> list[str]:
    losses, grads, seconds = zip(*runs, strict=True)
    scaled = (torch.stack(grads) - exact) / exact.norm()
    squared_error = scaled.square().sum() / len(runs)
    variance = scaled.var(0).sum()
    return [
        f"{sum(losses) / len(runs) - loss:+.4f}",
        f"{squared_error.sqrt():.3f}",
        f"{(squared_error - variance).clamp(min=0).sqrt():.3f}",
        f"{1000 * min(seconds):.0f}",
    ]


@torch.no_grad()
def read_states(name: str, text: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The hidden states, the output table, the labels, and the counts of the whole text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    words = text.read_text("utf-8").replace(" <unk>", "")
    tokens = torch.tensor(tokenizer(words, verbose=False).input_ids)
    ids = tokens[: SEQUENCES * (LENGTH + 1)].view(SEQUENCES, -1)
    hidden, weight = model.base_model(ids[:, :-1])[0], model.get_output_embeddings().weight
    counts = tokens.bincount(minlength=len(weight))
    return hidden.flatten(0, 1), weight, ids[:, 1:].flatten(), counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    print(describe_machine())
    torch.manual_seed(0)
    hidden, weight, labels, counts = read_states(options.model, options.text)
    shared = {
        f"num_samples={SHARED}": Objective(SHARED),
        "counts=": Objective(SHARED, samplers.Unigram(counts, SHARED)),
    }
    rows = []
    for dtype, others in ((torch.float32, shared), (torch.bfloat16, {})):
        inputs = (hidden.to(dtype), weight.to(dtype), labels)
        exact = measure(None, inputs[0].float(), inputs[1].float(), labels)
        for name, objective in ({"unpatched": None, "default": Objective()} | others).items():
            runs = [measure(objective, *inputs) for _ in range(DRAWS)]
            rows.append([dtype, name, *compare(runs, *exact[:2])])
    print_table(["type", "patch", "loss − exact", "error", "bias", "ms"], rows)


if __name__ == "__main__":
    spare_peers_page_faults()
    main()
