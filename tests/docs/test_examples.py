"""Each example, small, on generated data that has something to learn."""

import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import toy_language

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def figures(name, measure, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(x) for x in re.findall(rf"{measure} ([\d.]+),", capsys.readouterr().out)]

    return figures


@pytest.fixture
def purchases(tmp_path):
    """Item i is followed by i + 1. A guess finds it in the top 20 once in 10."""
    path, chance = tmp_path / "users.txt", random.Random(0)
    runs = [(chance.randrange(200), chance.randint(4, 6)) for _ in range(400)]
    lines = [
        [user, *((start + i) % 200 + 1 for i in range(n))] for user, (start, n) in enumerate(runs)
    ]
    path.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    return path


def test_sasrec(run, purchases):
    options = ("--heads", "default", "full", "shared", "--epochs", 12)
    ndcgs = run("sasrec.py", "NDCG@10", purchases, *options)
    assert len(ndcgs) == 3
    assert min(ndcgs) > 0.2


def test_two_tower(run, purchases):
    recalls = run("two_tower.py", "recall@20", purchases, "--epochs", 5)
    assert len(recalls) == 3
    assert min(recalls) > 0.8


def test_multi_label(run, tmp_path):
    path, chance = tmp_path / "rows.txt", random.Random(0)
    lines = ["513 20 60", " 3:1"]
    for feature in chance.choices(range(20), k=512):
        labels = range(3 * feature, 3 * feature + chance.randint(1, 3))
        lines.append(f"{','.join(map(str, labels))} {feature}:1")
    path.write_text("\n".join(lines))
    precisions = run("multi_label.py", "precision@1", path, path, "--samples", 20, "--epochs", 20)
    assert len(precisions) == 4
    assert min(precisions) > 0.8


def saved_model(folder, kind, **settings):
    """A tiny model with a text and a tokenizer. Returns the example's arguments."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    text = toy_language.text(400, seed=0)
    (folder / "text.txt").write_text(text)
    words = {word: index for index, word in enumerate(sorted(set(text.split())))}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(folder)
    sizes = {"vocab_size": 500, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings |= {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder / "text.txt", folder / "text.txt", folder / "tuned", "--model", folder


LLAMA_LIKE = {"intermediate_size": 16, "num_key_value_heads": 1, "pad_token_id": 0}


@pytest.mark.parametrize("kind", ["cohere", "gemma2"])
def test_fine_tuning_keeps_a_scale_or_a_cap(run, tmp_path, kind):
    """This vocabulary is too small to screen, so both runs take the same steps."""
    files = saved_model(tmp_path, kind, **LLAMA_LIKE)
    arguments = ("finetune_gpt2.py", "perplexity", *files, "--steps", 4, "--learning-rate", 0.1)
    assert run(*arguments) == pytest.approx(run(*arguments, "--full-softmax"), rel=1e-3)


def test_fine_tuning_learns_a_token_that_is_also_the_pad_id(run, tmp_path):
    files = saved_model(tmp_path, "llama", **LLAMA_LIKE)
    pad, word, *_ = sorted(set(files[0].read_text().split()))
    files[0].write_text(f"{word} {pad}\n" * 128)
    options = ("--steps", 25, "--learning-rate", 0.1, "--samples", 64)
    assert run("finetune_gpt2.py", "perplexity", *files, *options)[0] < 2


def test_fine_tuning(run, tmp_path):
    files = saved_model(tmp_path, "gpt2", n_positions=128)
    options = ("--steps", 60, "--learning-rate", 0.03, "--samples", 64)
    [sampled] = run("finetune_gpt2.py", "perplexity", *files, *options)
    [full] = run("finetune_gpt2.py", "perplexity", *files, *options, "--full-softmax")
    assert max(sampled, full) < 8  # from 500, and below what the words' frequencies give
