import json

import pytest

from transformer_kernels import functional
from transformer_kernels.cli import main

from .support.models import tiny
from .swap.test_families import family_pair


@pytest.fixture
def folder(tmp_path):
    tiny("RobertaForSequenceClassification", max_position_embeddings=40).save_pretrained(tmp_path)
    return str(tmp_path)


def test_bench_checks_times_and_saves(folder, tmp_path, capsys):
    results = tmp_path / "new" / "results.json"
    assert main(["bench", folder, "--seconds", "0", "--json", str(results)]) == 0
    rows = json.loads(results.read_text())["rows"]
    assert len(rows) == capsys.readouterr().out.count("  same") == 3
    assert all(row["speed_up"] == row["stock_ms"] / row["ours_ms"] for row in rows)


def test_bench_trains_and_reports_memory(tmp_path, capsys):
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path)
    options = ["--train", "--fused-loss", "--batch", "2x9-200", "--seconds", "0"]
    assert main(["bench", str(tmp_path), *options, "--json", str(tmp_path / "out.json")]) == 0
    assert "peak MB" in capsys.readouterr().out
    saved = json.loads((tmp_path / "out.json").read_text())["rows"][0]["saved_mb"]
    assert 0 < saved["ours"] < saved["stock"]


@pytest.mark.parametrize("name", ["GPT-2", "T5"])
def test_bench_generates(tmp_path, capsys, name):
    family_pair(name, "cpu")[0].save_pretrained(tmp_path)
    options = ["--generate", "--new-tokens", "5", "--seconds", "0", "--dtype", "fp32"]
    assert main(["bench", str(tmp_path), *options, "--json", str(tmp_path / "out.json")]) == 0
    assert capsys.readouterr().out.count("  same") == 2
    for row in json.loads((tmp_path / "out.json").read_text())["rows"]:
        rates = row["tokens_per_second"]
        assert row["speed_up"] == pytest.approx(rates["ours"] / rates["stock"])
        assert row["first_token_ms"].keys() == {"stock", "ours"}


def test_generation_that_cannot_be_gets_one_line(folder, capsys):
    assert "cannot generate" in one_line(capsys, "bench", folder, "--generate")
    options = ["--generate", "--head", "causal-lm", "--random-weights"]
    assert "--new-tokens must be from 1 to 6" in one_line(capsys, "bench", folder, *options)


def test_verify_builds_a_model_from_its_config_alone(folder, tmp_path, capsys):
    (tmp_path / "model.safetensors").unlink()
    assert main(["verify", folder, "--random-weights", "--head", "masked-lm"]) == 0
    assert "feed-forward" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["verify"], ["bench", "--seconds", "0"]])
def test_wrong_answers_fail_the_command(folder, monkeypatch, capsys, command):
    right = functional.add_norm
    # Wrong in the kernels' dtypes only, or the swap's own float64 trial would refuse the block.
    wrong = lambda x, *a, **k: right(x if x.element_size() == 8 else -x, *a, **k)  # noqa: E731
    monkeypatch.setattr(functional, "add_norm", wrong)
    assert main([*command, folder]) == 1
    assert "DIFFER" in capsys.readouterr().out


def test_info(folder, capsys):
    assert main(["info"]) == 0
    assert "CPU kernels" in capsys.readouterr().out
    assert main(["info", folder]) == 0
    assert "skips padding" in capsys.readouterr().out


def one_line(capsys, *argv):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("name", ["no-such-owner/no-such-model", "./no/such/folder", "two words"])
def test_an_unknown_model_gets_one_line(monkeypatch, capsys, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert f"{name} is neither a folder nor a model" in one_line(capsys, "bench", name)


def test_a_broken_folder_gets_one_line(folder, tmp_path, capsys):
    assert "longer than the model's 38" in one_line(capsys, "verify", folder, "--batch", "1x39")
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert "cannot load" in one_line(capsys, "verify", folder)
    (tmp_path / "config.json").write_text('{"model_type": "bert",}')
    assert "line 1 column" in one_line(capsys, "verify", folder)
    (tmp_path / "config.json").unlink()
    assert "no config.json" in one_line(capsys, "verify", folder)
