"""Fine-tune a pretrained model, with or without `fewmax.hf.patch`.

    python -m benchmarks.hugging_face.training trainer wiki.train.tokens wiki.valid.tokens --patch
    python -m benchmarks.hugging_face.training sft wiki.train.tokens wiki.valid.tokens
    python -m benchmarks.hugging_face.training masked wiki.train.tokens wiki.valid.tokens --steps 3

`trainer` and `sft` train SmolLM2 under `Trainer` and TRL's `SFTTrainer`, with their default
settings. `masked` trains XLM-RoBERTa under `Trainer`. Each run is a process of its own, sees the
same batches and dropout, and is judged by the model's own loss. Times are of the CPU.
"""

import argparse
import math
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers
import trl

import fewmax.hf
from benchmarks.common import describe_machine

BATCH, LENGTH, LEARNING_RATE = 4, 128, 1e-4
CAUSAL = ("HuggingFaceTB/SmolLM2-135M", transformers.AutoModelForCausalLM)
MASKED = ("FacebookAI/xlm-roberta-base", transformers.AutoModelForMaskedLM)
METRICS = ("loss", "entropy", "mean_token_accuracy")


def read_examples(path: Path, tokenizer: Any, count: int, is_masked: bool) -> datasets.Dataset:
    """Paragraphs from all over the file. Masks are fixed here, so that every run sees the same."""
    torch.manual_seed(0)
    lines = [line for line in path.read_text("utf-8").splitlines() if len(line) > 8 * LENGTH]
    chosen = [lines[index] for index in torch.randperm(len(lines))[:count]]
    ids = tokenizer(chosen, truncation=True, max_length=LENGTH).input_ids
    columns = {"input_ids": ids, "labels": ids}
    if is_masked:
        masked = transformers.DataCollatorForLanguageModeling(tokenizer)(ids)
        columns = {name: masked[name].tolist() for name in columns}
    return datasets.Dataset.from_dict(columns)


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        torch.manual_seed(state.global_step)  # a draw would shift the next step's dropout
        self.start = time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.process_time() - self.start)


def train(model: Any, tokenizer: Any, examples: datasets.Dataset, is_sft: bool) -> None:
    settings = {"per_device_train_batch_size": BATCH, "learning_rate": LEARNING_RATE}
    settings |= {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
    config, kind = transformers.TrainingArguments, transformers.Trainer
    if is_sft:
        config, kind = trl.SFTConfig, trl.SFTTrainer
    with tempfile.TemporaryDirectory() as folder:
        arguments, timer = config(folder, disable_tqdm=True, **settings), StepTimer()
        tokens = {"processing_class": tokenizer} if is_sft else {}
        trainer = kind(model, arguments, train_dataset=examples, callbacks=[timer], **tokens)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # to be judged in float32
    logs = [log for log in trainer.state.log_history if "loss" in log]
    for name in (name for name in METRICS if name in logs[0]):
        values = [log[name] for log in logs]
        print(f"{name}: mean {statistics.fmean(values):.4f},", *(f"{v:.3f}" for v in values))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{statistics.median(timer.seconds[1:]):.2f} s a step, peak memory {peak:.0f} MiB")


@torch.no_grad()
def exact_loss(model: Any, examples: datasets.Dataset) -> float:
    model.eval()
    total = count = 0.0
    for batch in examples.with_format("torch").iter(BATCH):
        labels = int((batch["labels"] != -100).sum())
        total, count = total + labels * float(model(**batch).loss), count + labels
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["trainer", "sft", "masked"])
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--patch", action="store_true")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--valid-batches", type=int, default=8)
    options = parser.parse_args()
    print(describe_machine())
    is_masked = options.task == "masked"
    name, kind = MASKED if is_masked else CAUSAL
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = kind.from_pretrained(name, dtype=torch.float32)
    if options.patch:
        fewmax.hf.patch(model)
    examples = read_examples(options.train, tokenizer, BATCH * options.steps, is_masked)
    train(model, tokenizer, examples, options.task == "sft")
    examples = read_examples(options.valid, tokenizer, BATCH * options.valid_batches, is_masked)
    loss = exact_loss(model, examples)
    print(f"exact loss {loss:.4f}, perplexity {math.exp(loss):.2f}; {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
