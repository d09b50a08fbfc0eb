"""The model folder."""

import json
import math
import shutil
from pathlib import Path

import pytest
from reference_shares import log_share
from safetensors.torch import load_file, save_file

from fewmax import InputError, lm
from fewmax._io import archive
from fewmax.lm.storage.folder import FILES

SAMPLES = Path(__file__).parents[1] / "samples"
TINY = lm.Settings(dim=4, epochs=1)


@pytest.fixture
def folder(toy_model, tmp_path):
    return shutil.copytree(toy_model, tmp_path / "model")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def unshared_scores(folder, lines, exact=False):
    """As they were recorded, with the whole of `<unk>` for each unknown word."""
    results = lm.load(folder).score(lines, exact=exact, self_normalized=not exact)
    return [r.score - sum(log_share(folder, word) for word in r.tokens[:-1]) for r in results]


def test_format_version_1_opens_and_scores_as_it_did():
    """Never regenerate this sample: it stands for the folders that users have."""
    recorded = json.loads((SAMPLES / "lm-format-1-scores.json").read_text())
    for key, exact in (("scores", False), ("exact_scores", True)):
        scores = unshared_scores(SAMPLES / "lm-format-1", recorded["lines"], exact)
        assert scores == pytest.approx(recorded[key], abs=1e-4)


@pytest.mark.parametrize(
    ("version", "model"),
    [
        *(
            (version, model)
            for version in (2, 5)
            for model in ("lstm", "transformer", "log-bilinear")
        ),
        (3, "lstm"),
        (4, "lstm"),
        (6, "lstm"),
    ],
)
def test_later_format_versions_open_score_and_resume(version, model, tmp_path):
    """Never regenerate these either. Each was stopped in its second epoch."""
    sample = SAMPLES / f"lm-format-{version}"
    folder = shutil.copytree(sample / model, tmp_path / model)
    recorded = json.loads((sample / "expected.json").read_text("utf-8"))[model]
    opened = lm.load(folder)
    scores = unshared_scores(folder, recorded["lines"])
    assert scores == pytest.approx(recorded["scores"], abs=1e-4)
    events, files = [], {name: sample / file for name, file in recorded.get("files", {}).items()}
    lm.train(
        sample / "text.txt",
        folder,
        settings=opened.settings,
        resume=True,
        report=events.append,
        **files,
    )
    assert events[0].step == recorded["step"]
    assert events[-1].validation.perplexity == pytest.approx(recorded["perplexity"], rel=0.05)


def test_a_model_is_not_overwritten_unasked(folder, toy_text):
    before = contents(folder)
    with pytest.raises(InputError, match="`overwrite=True`"):
        lm.train(toy_text / "valid.txt", folder, settings=TINY)
    assert contents(folder) == before
    (folder / "notes.txt").write_text("mine")
    lm.train(toy_text / "valid.txt", folder, settings=TINY, overwrite=True)
    assert lm.load(folder).settings.dim == 4
    assert set(contents(folder)) == {*before, "notes.txt"}


def test_a_full_disk_loses_nothing(folder, toy_text, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(archive, "save_file", fill_the_disk)
    with pytest.raises(InputError, match="No space left"):
        lm.train(toy_text / "valid.txt", folder, settings=TINY, overwrite=True)
    assert contents(folder) == before


def test_an_unwritable_folder_is_refused_before_the_text_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        lm.train(tmp_path / "missing.txt", tmp_path / "file" / "model")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", ["missing", "empty", "cut"])
def test_a_damaged_file_is_named(folder, name, harm):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if harm != "missing":
        (folder / name).write_bytes(content[: len(content) // 2 if harm == "cut" else 0])
    with pytest.raises(InputError, match=name):
        lm.load(folder)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("settings.json", lambda d: d.update(format_version=7), "version 7.*upgrade"),
        ("settings.json", lambda d: d.update(format="other"), "no language model"),
        ("settings.json", lambda d: d["settings"].pop("loss"), "settings must be"),
        ("settings.json", lambda d: d["settings"].update(loss=[]), "`loss` must be"),
        ("settings.json", lambda d: d["settings"].update(dim=10**9), "does not match"),
        ("settings.json", lambda d: d["settings"].update(layers=10**9), "does not match"),
        ("settings.json", lambda d: d["settings"].update(samples=3), "does not match"),
        ("settings.json", lambda d: d["settings"].update(model="transformer"), "does not match"),
        ("settings.json", lambda d: d["training"].update(step="9"), "record of the training"),
        ("vocabulary.json", lambda d: d["counts"].pop(), "of one length"),
        ("vocabulary.json", lambda d: d.update(tokens=["a"] * len(d["counts"])), "distinct"),
        (
            "vocabulary.json",
            lambda d: d.update(tokens=["\n", "<unk>", "a"], counts=[1] * 3),
            "match",
        ),
    ],
)
def test_wrong_contents_are_explained(folder, name, edit, message):
    document = json.loads((folder / name).read_text())
    edit(document)
    (folder / name).write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        lm.load(folder)


@pytest.mark.parametrize("change", [{"layers": 1}, {"tied": True}], ids=str)
@pytest.mark.parametrize("flags", [[], ["--exact"]], ids=str)
def test_no_tensor_is_left_out_in_silence(fewmax, toy_text, tmp_path, change, flags):
    lm.train(toy_text / "valid.txt", tmp_path, settings=lm.Settings(dim=4, epochs=1, layers=2))
    document = json.loads((tmp_path / "settings.json").read_text())
    document["settings"] |= change
    (tmp_path / "settings.json").write_text(json.dumps(document))
    assert "does not match" in fewmax("lm", "score", tmp_path, *flags, stdin="a\n", status=1).err


def test_nan_weights_are_refused(folder):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    weights["head.bias"][1] = math.nan
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match="NaN"):
        lm.load(folder)


def test_one_changed_bit_is_noticed(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        lm.load(folder)
