"""Fine-tune a Hugging Face language model without the full logits, by `fewmax.hf.patch`.

    python examples/finetune_gpt2.py train.txt valid.txt tuned
    python examples/finetune_gpt2.py train.txt valid.txt tuned-full --full-softmax

It needs `transformers`. Both commands take the same steps on the same text.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import fewmax

BATCH, LENGTH = 4, 128


def fine_tune(model: PreTrainedModel, blocks: Tensor, options: argparse.Namespace) -> None:
    optimizer = fewmax.optim.AdamW(model.parameters(), lr=options.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    model.train()
    for rows in torch.randint(len(blocks), (options.steps, BATCH)):
        tokens = blocks[rows]
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def perplexity(model: PreTrainedModel, blocks: Tensor) -> float:
    """By the model's own loss, over the whole vocabulary."""
    model.eval()
    total = sum(model(tokens, labels=tokens).loss * len(tokens) for tokens in blocks.split(BATCH))
    return float((total / len(blocks)).exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("train", "valid", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--full-softmax", action="store_true")
    parser.add_argument("--samples", type=int, help="shared negatives, in place of screening")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--valid-blocks", type=int, default=128)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    if not options.full_softmax:
        fewmax.hf.patch(model, num_samples=options.samples, sparse=True)

    def read_blocks(path: Path) -> Tensor:
        lines = path.read_text("utf-8").splitlines(keepends=True)
        ids = [token for line in lines for token in tokenizer(line, verbose=False).input_ids]
        return torch.tensor(ids).unfold(0, LENGTH, LENGTH)

    training, validation = read_blocks(options.train), read_blocks(options.valid)
    validation = validation[:: max(1, len(validation) // options.valid_blocks)]
    start = time.perf_counter()
    fine_tune(model, training, options)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak / (2**20 if sys.platform == "darwin" else 2**10)

    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    tuned = perplexity(AutoModelForCausalLM.from_pretrained(options.out), validation)
    print(f"perplexity {tuned:.2f}, trained in {seconds:.0f} s, peak memory {mebibytes:.0f} MiB")


if __name__ == "__main__":
    main()
