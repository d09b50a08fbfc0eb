"""Pretrained models under `Trainer`, with and without `fewmax.hf.patch`.

    python benchmarks/hf_training.py causal wiki.train.tokens wiki.valid.tokens unpatched
    python benchmarks/hf_training.py masked wiki.train.tokens wiki.valid.tokens patched
    python benchmarks/hf_training.py masked wiki.train.tokens wiki.valid.tokens steps

A variant trains in a process of its own, on the same batches as the others, and is judged by the
model's own loss. `steps` instead times whole steps of all variants in turn. Times are of the CPU.
"""

import argparse
import math
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from common import describe_machine, print_table
from torch import Tensor, nn
from torch.nn import functional as F

import fewmax.hf
import fewmax.optim

LENGTH, LEARNING_RATE = 128, 1e-4
TASKS = {  # the model, its class, sequences in a batch, and steps
    "causal": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, 2, 50),
    "masked": ("FacebookAI/xlm-roberta-base", transformers.AutoModelForMaskedLM, 4, 20),
}
VARIANTS = ("unpatched", "masked-positions", "patched", "patched-sparse")

Batch = dict[str, Tensor]


def read_examples(path: Path, task: str, count: int) -> Batch:
    """Blocks from all over the file. Masks are fixed here, so that every variant sees the same."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TASKS[task][0])
    lines = [line for line in path.read_text("utf-8").splitlines() if len(line) > 8 * LENGTH]
    chosen = [lines[index] for index in torch.randperm(len(lines))[:count]]
    ids = tokenizer(chosen, truncation=True, max_length=LENGTH, return_tensors="pt").input_ids
    if task == "causal":
        return {"input_ids": ids, "labels": ids}
    masked = transformers.DataCollatorForLanguageModeling(tokenizer)(ids.tolist())
    return {name: masked[name] for name in ("input_ids", "labels")}


def split(examples: Batch, size: int) -> list[Batch]:
    parts = zip(*(each.split(size) for each in examples.values()), strict=True)
    return [dict(zip(examples, part, strict=True)) for part in parts]


def masked_positions_loss(model: Any, batch: Batch) -> Tensor:
    """The model's own loss, without logits for the positions that have no label."""
    hidden, has_label = model.base_model(batch["input_ids"])[0], batch["labels"] != -100
    return F.cross_entropy(model.lm_head(hidden[has_label]), batch["labels"][has_label])


class MaskedPositionsTrainer(transformers.Trainer):
    def compute_loss(self, model: nn.Module, inputs: Batch, **_: Any) -> Tensor:
        return masked_positions_loss(model, inputs)


@torch.no_grad()
def exact_loss(model: nn.Module, task: str, examples: Batch) -> float:
    model.eval()
    total = count = 0.0
    for batch in split(examples, 4):
        loss = model(**batch).loss if task == "causal" else masked_positions_loss(model, batch)
        labels = int((batch["labels"] != -100).sum())
        total, count = total + labels * float(loss), count + labels
    return total / count


def train(model: nn.Module, variant: str, examples: Batch, size: int) -> None:
    optimizer = None
    if variant.startswith("patched"):
        fewmax.hf.patch(model, sparse=variant == "patched-sparse")
    if variant == "patched-sparse":
        optimizer = fewmax.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    rows = [{name: each[0] for name, each in row.items()} for row in split(examples, 1)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=size,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        kind = MaskedPositionsTrainer if variant == "masked-positions" else transformers.Trainer
        trainer = kind(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
        start = time.process_time()
        trainer.train()
    seconds = (time.process_time() - start) * size / len(rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{variant}: {seconds:.2f} s a step, peak memory {peak:.0f} MiB")


def time_steps(model: nn.Module, batches: list[Batch]) -> None:
    """What `Trainer` does in a step. The two optimizers share their moments, to fit in memory."""
    dense = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    sparse = fewmax.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    times: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    model.train()
    for batch in batches:
        for variant in VARIANTS:
            fewmax.hf.unpatch(model)
            if variant.startswith("patched"):
                fewmax.hf.patch(model, sparse=variant == "patched-sparse")
            if variant == "patched-sparse" and not sparse.state:
                sparse.load_state_dict(dense.state_dict())
            start = time.process_time()
            is_manual = variant == "masked-positions"
            (masked_positions_loss(model, batch) if is_manual else model(**batch).loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            (sparse if variant == "patched-sparse" else dense).step()
            model.zero_grad()
            times[variant].append(time.process_time() - start)
    seconds = {variant: statistics.median(each[1:]) for variant, each in times.items()}
    rows = [(name, f"{s:.2f}", f"{seconds['unpatched'] / s:.2f}×") for name, s in seconds.items()]
    print_table(["variant", "seconds a step", "against unpatched"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("variant", choices=[*VARIANTS, "untrained", "steps"])
    options = parser.parse_args()
    print(describe_machine())
    name, kind, size, steps = TASKS[options.task]
    examples = read_examples(options.train, options.task, size * steps)
    model = kind.from_pretrained(name, dtype=torch.float32)
    if options.variant == "steps":
        time_steps(model, split(examples, size)[:4])
        return
    if options.variant != "untrained":
        train(model, options.variant, examples, size)
    loss = exact_loss(model, options.task, read_examples(options.valid, options.task, 48))
    print(f"exact loss {loss:.4f}, perplexity {math.exp(loss):.2f}; {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
