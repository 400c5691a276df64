import json

import pytest
import torch

from transformer_kernels.backends.arguments import FeedForward
from transformer_kernels.cli import main
from transformer_kernels.functional.feed_forward_gradients import with_reference

from .support.backends import redirected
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
def test_wrong_answers_fail_the_command(folder, capsys, command):
    def wrong(name, *args):
        return -with_reference(FeedForward(*args)), torch.empty(0)

    with redirected(["feed_forward_forward"], wrong):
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
    assert "is a Git LFS pointer" in one_line(capsys, "verify", folder)
    assert "give the folder" in one_line(capsys, "verify", f"{folder}/model.safetensors")
    (tmp_path / "config.json").unlink()
    assert "no config.json" in one_line(capsys, "verify", folder)


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b'{"model_type": "bert",}', "line 1 column"),
        (b"", "line 1 column"),
        ('{"model_type": "bert"}'.encode("utf-8-sig"), "BOM"),
        ('{"model_type": "bert"}'.encode("utf-16"), "byte 0xff"),
    ],
)
def test_a_config_that_transformers_cannot_parse_gets_its_cause(tmp_path, capsys, saved, cause):
    (tmp_path / "config.json").write_bytes(saved)
    line = one_line(capsys, "verify", str(tmp_path))
    assert "config.json is not JSON in plain UTF-8" in line and cause in line


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": "32"}, "'hidden_size' expected int, got str"),
        ({"hidden_act": "GELU"}, "the setting 'GELU' is unknown"),
        ({"intermediate_size": 64}, "is [48] in the weights and [64] by config.json"),
        ({"num_hidden_layers": 3}, "the weights lack roberta.encoder.layer.2"),
        ({"model_type": "bert"}, "the weights lack bert.encoder.layer.0"),
    ],
)
def test_a_wrong_setting_is_named(folder, tmp_path, capsys, settings, cause):
    edit(tmp_path / "config.json", **settings)
    assert cause in one_line(capsys, "verify", folder)


def test_unusual_settings_read_like_the_usual_ones(tmp_path, capsys):
    tiny("GPT2LMHeadModel", num_hidden_layers=1).save_pretrained(tmp_path)
    command = ["verify", str(tmp_path), "--batch", "2x2-4"]
    edit(tmp_path / "config.json", pad_token_id=0)
    assert main(command) == 0
    clean = capsys.readouterr().out
    edit(tmp_path / "config.json", pad_token_id=-1, return_dict=False)
    assert main(command) == 0
    assert capsys.readouterr().out == clean
    edit(tmp_path / "generation_config.json", pad_token_id="1")
    assert "generation_config.json has a bad value" in one_line(capsys, *command)
