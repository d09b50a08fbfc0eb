"""Break the mathematics on purpose, one place at a time, and check that CI's tests notice.

    python tools/mutate.py [WORD...]

With words, only the faults whose names have one are tried. The source is never touched.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/fewmax"


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = {
    "definition: the sign of log Q": Fault(
        "losses/nce.py", "noise_scores - candidates", "noise_scores + candidates", "mathematics"
    ),
    "definition: hits stay in sampled logistic": Fault(
        "losses/logistic.py", "log_q, target, cand", "log_q, target - 99, cand", "mathematics"
    ),
    "definition: the target replaces no candidate": Fault(
        "losses/sampled_softmax.py",
        "remove_hits is not False:",
        "remove_hits is True:",
        "mathematics",
    ),
    "definition: the z penalty counts u(t) / Q(t)": Fault(
        "losses/sampled_softmax.py",
        "partition_terms(target_scores,",
        "partition_terms(target_scores - candidates.target_log_q,",
        "mathematics",
    ),
    "definition: Q lacks its factor k": Fault(
        "samplers/strata.py", " + math.log(k / len(masses))", "", "samplers"
    ),
    "definition: an example is its own in-batch negative": Fault(
        "samplers/in_batch.py", "(is_class.sum() - 1)", "is_class.sum()", "learning_samplers"
    ),
    "definition: score lacks negative sampling's log Q": Fault(
        "_core/exact/methods.py", "link(scores.corrected(values, ids))", "link(values)", "head"
    ),
    "definition: log Z's gradient ignores the upstream one": Fault(
        "_core/exact/blockwise.py", "shares *= upstream[examples, :1]", "pass", "head"
    ),
    "definition: Adam's v does not decay when idle": Fault(
        "_kernels/reference/updates.py", "gap * betas.log_beta2", "0 * gap", "optim"
    ),
    "definition: a rare row keeps its momentum": Fault(
        "_kernels/reference/updates.py", "first * ~is_rare", "first", "idle_rows"
    ),
    "definition: the cap comes before the scale": Fault(
        "_kernels/reference/scores.py",
        "tanh(products / self.softcap)",
        "tanh(products / self.softcap / self.scale)",
        "score_options",
    ),
    "definition: the angular margin helps the target": Fault(
        "_kernels/reference/scores.py",
        "- sine * math.sin(angle)",
        "+ sine * math.sin(angle)",
        "score_options",
    ),
    "resizing: new rows owe all past weight decay": Fault(
        "optim/growth.py", 'starts["last_decay"] = decay_mark(state)', "pass", "resizing"
    ),
    "definition: NumPy's LSTM swaps two gates": Fault(
        "lm/scoring/numpy_scorer.py", "i, f, g, o =", "f, i, g, o =", "lm_models"
    ),
    "clusters: the base draw also stands for the pool": Fault(
        "samplers/hard_negatives/clustered.py",
        "with_removed(problem.candidates, is_covered)",
        "problem.candidates",
        "clusters",
    ),
    "clusters: the wide draw also stands for the pool": Fault(
        "samplers/hard_negatives/wide_draw.py", "strata.masses.mul_(is_kept)", "pass", "clusters"
    ),
    "clusters: the wide draw's classes lose the base's Q": Fault(
        "samplers/hard_negatives/wide_draw.py", " / len(draws)", "", "clusters"
    ),
    "clusters: a missed target is pulled up in full": Fault(
        "samplers/hard_negatives/clustered.py",
        "damps_missed=True",
        "damps_missed=False",
        "clusters",
    ),
    "clusters: the target replaces none of their candidates": Fault(
        "_core/loss/own_candidates.py",
        "noise = without_replaced(noise, own.replaces)",
        "pass",
        "clusters",
    ),
    "screening: Q ignores the width of its group": Fault(
        "_kernels/cpu/screening/choice.py",
        "shares[j] / (high - low)",
        "shares[j]",
        "screening_kernels",
    ),
    "screening: the target's Q ignores the threshold": Fault(
        "_kernels/cpu/screening/choice.py", "peak + np.log(threshold)", "peak", "mathematics"
    ),
    "screening: a later run always wins": Fault(
        "_kernels/cpu/screening/reservoir.py",
        "sums, depths = variables(before)",
        "sums, depths = variables([each * 0.0 for each in before])",
        "screening_kernels",
    ),
    "screening: rounding ignores the zero point": Fault(
        "_kernels/cpu/screening/rounding.py",
        "_start_of_sum(octets[n][",
        "-_start_of_sum(octets[n][",
        "screening_kernels",
    ),
    "screening: rounding leaves the columns unbalanced": Fault(
        "_kernels/cpu/screening/rounding.py",
        "query_spread / row_spread",
        "row_spread / row_spread",
        "screening_kernels",
    ),
    "eval mode: the loss stays sampled": Fault(
        "_heads/base.py",
        "None and not self.training",
        "None and self.training is None",
        "default_head",
    ),
    "numba: the sign of log Q": Fault(
        "_kernels/cpu/batch_loss.py",
        " - _value_at(classes.log_q, j",
        " + _value_at(classes.log_q, j",
        "sampled_loss",
    ),
    "numba: the hit mask skips the first place": Fault(
        "_kernels/cpu/example_loss.py", "ids[j] == target", "j and ids[j] == target", "sampled_loss"
    ),
    "numba: the bias's gradient lacks the mean's 1 / N": Fault(
        "_kernels/cpu/shared_grads.py",
        "strip_sums, upstream[(start + n) * step]",
        "strip_sums, np.float32(1)",
        "sampled_loss",
    ),
    "numba: exact scores ignore the rows' lengths": Fault(
        "_kernels/cpu/block_scores.py", "WIDTH :], cosine,", "WIDTH :], False,", "cpu_kernels"
    ),
    "numba: memory is recycled while it is in use": Fault(
        "_kernels/cpu/aligned.py",
        "weakref.finalize(owner, _keep, memory).atexit = False",
        "_keep(memory)",
        "cpu_kernels",
    ),
    "numba: the sign of log Z's gradient": Fault(
        "_kernels/cpu/autograd.py", "(-scales *", "(scales *", "sampled_loss"
    ),
    "numba: weight decay skips idle steps": Fault(
        "_kernels/cpu/updates.py", "-DECAY_UNIT * passed", "0.0 * passed", "optim"
    ),
    "numba: log Z forgets earlier blocks": Fault(
        "_kernels/cpu/reductions.py", "total += _exp(log_sums[n] - shift)", "pass", "head"
    ),
    "numba: the LSTM's cell gradient skips the forget gate": Fault(
        "lm/networks/lstm_kernels.py",
        "(f32(1) - gate), grad * gate",
        "(f32(1) - gate), grad",
        "lm_models",
    ),
    "numba: word2vec's NCE subtracts its offsets": Fault(
        "vectors/training/cpu/group.py",
        "address) + offset)",
        "address) - offset)",
        "vectors_kernel",
    ),
    "triton: the sign of log Q": Fault(
        "_kernels/gpu/shared.py", "known) - load_each(", "known) + load_each(", "gpu_loss"
    ),
    "triton: hits stay": Fault(
        "_kernels/gpu/score_grads.py", 'x = tl.where(hits, float("-inf"), x)', "pass", "gpu_loss"
    ),
    "triton: the bias's gradient ignores the upstream one": Fault(
        "_kernels/gpu/shared.py",
        "scale.to(tl.float32) * target_grad",
        "target_grad",
        "gpu_loss",
    ),
    "triton: the target's score lacks log Z": Fault(
        "_kernels/gpu/score_grads.py", "positive -= log_zs", "pass", "gpu_loss"
    ),
}


def first_failure(fault: Fault, copy: Path) -> str | None:
    """The test that fails first on a `copy` of the package with this fault."""
    path = copy / fault.file
    sound = path.read_text("utf-8")
    path.write_text(sound.replace(fault.right, fault.wrong), "utf-8")
    tests = next(ROOT.glob(f"tests/**/test_{fault.tests}.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not slow", tests]
    environment = os.environ | {"PYTHONPATH": str(copy.parent), "COLUMNS": "200"}
    output = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    path.write_text(sound, "utf-8")
    found = re.search(r"^FAILED \S*::(\w+)", output, re.M)
    return found[1] if found else None


if __name__ == "__main__":
    chosen = [name for name in FAULTS if any(word in name for word in sys.argv[1:] or [""])]
    for name, fault in FAULTS.items():
        if fault.right not in (PACKAGE / fault.file).read_text("utf-8"):
            sys.exit(f"{name}: {fault.file} no longer has {fault.right!r}")
    with tempfile.TemporaryDirectory() as scratch:
        package, failures = shutil.copytree(PACKAGE, Path(scratch, "fewmax")), []
        for name in chosen:
            failures.append(first_failure(FAULTS[name], package))
            print(f"{name}: {failures[-1] or 'NOT NOTICED'}", flush=True)
    sys.exit(not all(failures))
