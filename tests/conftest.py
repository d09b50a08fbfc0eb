import io
import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import toy_language
import toy_topics
from hypothesis import settings

from fewmax import cli, lm

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each run

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


# Left to `make test-slow`: costlier cases of what another test covers, and unusual set-ups.
SLOW = [
    r"test_torch_compile_is_one_graph",
    r"test_torch_compile_gives_the_same_gradients\[(?!numba-True-False|torch-False-False)",
    r"test_the_default_compiler",
    r"test_an_optimizers_step_can_be_compiled",
    r"test_every_loss_learns_the_language\[(?!nce)",
    r"test_each_model_learns_the_toy_language\[True",
    r"test_the_defaults_suit_a_tiny_text",
    r"test_real_training_recovers.*(-True\]|SampledSoftmax)",
    r"test_training_learns_and_a_cpu_resumes_it",
    r"test_sizes_of_one_and_past_a_block\[(many-tiles|large-draw-logistic)",
    r"test_scores_converge_to_what_the_theory_says",
    r"test_the_cap_on_rates",
    r"test_example_runs_on_two_ranks",
    r"test_without_a_shared_disk",
    r"test_a_long_run_with_rare_classes",
    r"test_the_demo_beats",
    r"test_the_lesson_shows",
    r"test_kernels_load_from_disk",
    r"test_ten_steps_match_one_process\[(?!nce|sampled softmax|full logistic).*-True\]",
    r"test_two_steps_and_two_more_are_four\[(?!adamw)",
    r"test_a_signal_to_one_rank.*\[(?!lstm)",
    r"test_the_first_rank_reads.*\[softmax",
    r"test_without_triton",
    r"test_an_install_with_nowhere_to_cache",
    r"test_a_forked_worker",
    r"test_more_classes_than_float32",
    r"test_every_kernel_compiles_for_sm_90",
    r"test_a_head_that_grows_keeps_its_clusters",
    r"test_it_learns_what_a_small_shared_draw_misses",
    r"test_exact_methods_(compile_to_one_graph|run_in_onnx_runtime)",
    r"test_a_recipe_resumes",
    r"test_the_fsdp_recipe",
    r"test_a_compiled_model",
    r"test_bfloat16_is_as_near_to_float32_as_the_models_own\[cast",
    r"test_trainer_takes_the_unpatched_steps_at_every_class\[(?!llama)",
    r"test_a_resumed_run_ends_where_an_unbroken",
    r"test_a_trainer_that_keeps_the_labels_back",
    r"test_a_sharded_head_beside_fsdp_clips_and_resumes\[(?!True-AdamW)",
    r"test_importing_needs_no_transformers",
    r"test_a_bfloat16_table_beside_a_float32_bias",
]
# The files that test the commands, and not the library on which they are built.
COMMANDS = (
    r"test_(cli|lm|vector|gpu_vectors|fasttext|file_kinds|fuzz|lesson|messages|outputs|question"
    r"|sources|status|stream|subwords|text|torchrun|user_dict)"
)
_unmatched, _uncollected = set(SLOW), []


def pytest_collectreport(report):
    if not report.passed:
        _uncollected.append(report.nodeid)


@pytest.fixture
def unmatched_slow_patterns(pytestconfig):
    is_whole = pytestconfig.args_source is pytestconfig.ArgsSource.TESTPATHS
    is_narrowed = any(pytestconfig.getoption(name, None) for name in ("ignore", "lf"))
    if _uncollected or not is_whole or is_narrowed:
        pytest.skip("needs every test to be collected")
    return _unmatched


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if matched := {pattern for pattern in SLOW if re.match(pattern, item.name)}:
            item.add_marker(pytest.mark.slow)
            _unmatched.difference_update(matched)
        if re.match(COMMANDS, item.path.name):
            item.add_marker(pytest.mark.commands)
    # By then the kernels are cached, where each rank would compile them.
    items.sort(key=lambda item: item.path.parent.name == "ranks")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _threads(request):
    """Two workers share the cores, so only the tests of the CPU's kernels take two threads."""
    uses_kernels = request.path.stem in ("test_cpu_kernels", "test_sampled_loss", "test_optim")
    torch.set_num_threads(2 if uses_kernels else 1)


@pytest.fixture(autouse=True)
def _keep_to_the_cpu(request, monkeypatch):
    """`device="auto"` would take a GPU, which only `gpu/`, `ranks/` and the docs expect."""
    if request.path.parent.name not in ("gpu", "ranks") and request.path.name != "test_docs.py":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def toy_text(tmp_path_factory):
    """Files of the toy language: `train.txt` and `valid.txt`."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "train.txt").write_text(toy_language.text(3000, seed=0))
    (folder / "valid.txt").write_text(toy_language.text(300, seed=1))
    return folder


@pytest.fixture(scope="session")
def toy_model(toy_text):
    """The folder of an NCE model of the toy language."""
    chosen = lm.Settings(dim=64, learning_rate=0.01, dropout=0.0)
    lm.train(
        toy_text / "train.txt",
        toy_text / "model",
        valid=toy_text / "valid.txt",
        settings=chosen,
        device="cpu",
    )
    return toy_text / "model"


@pytest.fixture
def fewmax(monkeypatch, capsys):
    """Runs the command in this process."""

    def run(*arguments, stdin="", status=0):
        monkeypatch.setattr(sys, "argv", ["fewmax", *map(str, arguments)])
        stream = io.BytesIO(stdin.encode())
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stream))
        with pytest.raises(SystemExit) as ending:
            cli.main()
        output = capsys.readouterr()
        assert ending.value.code == status, output.err
        return output

    return run


@pytest.fixture(scope="session")
def topic_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("topics") / "topics.txt"
    path.write_text("".join(" ".join(line) + "\n" for line in toy_topics.lines(3000)))
    return path
