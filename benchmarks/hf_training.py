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
    "causal": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, 2, 40),
    "masked": ("FacebookAI/xlm-roberta-base", transformers.AutoModelForMaskedLM, 4, 16),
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


class SameDropout(transformers.TrainerCallback):
    """A draw of candidates takes random numbers, which would shift the next step's dropout."""

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        torch.manual_seed(state.global_step)


@torch.no_grad()
def exact_loss(model: nn.Module, task: str, examples: Batch) -> float:
    model.eval()
    total = count = 0.0
    for batch in split(examples, 4):
        loss = model(**batch).loss if task == "causal" else masked_positions_loss(model, batch)
        labels = int((batch["labels"] != -100).sum())
        total, count = total + labels * float(loss), count + labels
    return total / count


def prepare(model: nn.Module, variant: str) -> None:
    fewmax.hf.unpatch(model)
    if variant.startswith("patched"):
        fewmax.hf.patch(model, sparse=variant == "patched-sparse")


def new_optimizer(model: nn.Module, variant: str) -> torch.optim.Optimizer:
    """`Trainer`'s default, or fewmax's with the same settings."""
    if variant == "patched-sparse":
        return fewmax.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)


def train(model: nn.Module, variant: str, examples: Batch, size: int) -> None:
    prepare(model, variant)
    optimizer = new_optimizer(model, variant) if variant == "patched-sparse" else None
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
        trainer.add_callback(SameDropout)
        start = time.process_time()
        trainer.train()
    seconds = (time.process_time() - start) * size / len(rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{variant}: {seconds:.2f} s a step, peak memory {peak:.0f} MiB")


def time_steps(model: nn.Module, batches: list[Batch]) -> None:
    """What `Trainer` does in a step. The optimizers are timed last, to save memory."""
    passes: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for batch in batches:
        for variant in VARIANTS:
            passes[variant].append(time_gradients(model, variant, batch))
    updates = {}
    for variant in ("patched-sparse", "patched"):  # the other variants' gradients are dense too
        time_gradients(model, variant, batches[0])
        optimizer, times = new_optimizer(model, variant), []
        for _ in batches:
            start = time.process_time()
            optimizer.step()
            times.append(time.process_time() - start)
        updates[variant] = statistics.median(times[1:])
        del optimizer
    parts = {
        variant: (statistics.median(times[1:]), updates.get(variant, updates["patched"]))
        for variant, times in passes.items()
    }
    rows = [
        (name, *(f"{s:.2f}" for s in (*each, sum(each))), sum(parts["unpatched"]) / sum(each))
        for name, each in parts.items()
    ]
    header = ["variant", "gradients, s", "AdamW, s", "step, s", "against unpatched"]
    print_table(header, [(*row[:-1], f"{row[-1]:.2f}×") for row in rows])


def time_gradients(model: nn.Module, variant: str, batch: Batch) -> float:
    """Freeing the last gradients, both passes, and clipping."""
    prepare(model.train(), variant)
    start, is_manual = time.process_time(), variant == "masked-positions"
    model.zero_grad()
    (masked_positions_loss(model, batch) if is_manual else model(**batch).loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return time.process_time() - start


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
        time_steps(model, split(examples, size)[:3])
        return
    if options.variant != "untrained":
        train(model, options.variant, examples, size)
    loss = exact_loss(model, options.task, read_examples(options.valid, options.task, 48))
    print(f"exact loss {loss:.4f}, perplexity {math.exp(loss):.2f}; {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
