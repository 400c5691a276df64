import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

from transformer_kernels.backends.arguments import FeedForward
from transformer_kernels.bench import memory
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
    files = ["--json", str(results), "--plot", str(tmp_path / "plot.svg")]
    assert main(["bench", folder, "--seconds", "0", *files]) == 0
    rows = json.loads(results.read_text())["rows"]
    assert len(rows) == capsys.readouterr().out.count("  same") == 3
    for row in rows:
        assert (
            row["speed_up"] == row["timings"]["stock"]["ms"] / row["timings"]["accelerated"]["ms"]
        )
    assert (tmp_path / "plot.svg").read_text().count("peak MB") == 3


def test_bench_trains_and_reports_memory(tmp_path, capsys):
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path)
    options = ["--train", "--fused-loss", "--batch", "2x9-200", "--seconds", "0"]
    assert main(["bench", str(tmp_path), *options, "--json", str(tmp_path / "out.json")]) == 0
    assert "peak MB" in capsys.readouterr().out
    timings = json.loads((tmp_path / "out.json").read_text())["rows"][0]["timings"]
    assert 0 < timings["accelerated"]["saved_mb"] < timings["stock"]["saved_mb"]


@pytest.mark.parametrize("name", ["GPT-2", pytest.param("T5", marks=pytest.mark.slow)])
def test_bench_generates(tmp_path, capsys, name):
    family_pair(name, "cpu")[0].save_pretrained(tmp_path)
    options = ["--generate", "--new-tokens", "5", "--seconds", "0", "--dtype", "fp32"]
    assert main(["bench", str(tmp_path), *options, "--json", str(tmp_path / "out.json")]) == 0
    assert capsys.readouterr().out.count("  same") == 2
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    for batch, row in zip((1, 4), rows, strict=True):
        for timing in row["timings"].values():
            assert timing["throughput"] == pytest.approx(batch * 5e3 / timing["ms"])
            assert timing["first_token_ms"] > 0


def timed(capsys, model, *options):
    assert main(["bench", str(model), "--seconds", "0", *options]) == 0
    output = capsys.readouterr().out
    assert "  same" in output and "our kernels" in output
    return output.splitlines()[0]


@pytest.mark.parametrize(
    ("name", "batch"),
    [("ViT", "2"), ("Whisper", "2x5"), ("PatchTST", "2"), ("TimeSeriesTransformer", "2")],
)
@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--train", "--autocast"], marks=pytest.mark.slow)],
    ids=["inference", "training"],
)
def test_bench_takes_images_speech_and_series(tmp_path, capsys, name, batch, options):
    model = family_pair(name, "cpu")[0]
    model.save_pretrained(tmp_path)
    title = timed(capsys, tmp_path, "--batch", batch, *options)
    assert type(model).__name__ in title and ("bfloat16 autocast" in title) == bool(options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertModel", {}),
        ("BertForMaskedLM", {}),
        ("BertForMultipleChoice", {}),
        ("GPT2ForSequenceClassification", {"pad_token_id": None}),
        ("BertForQuestionAnswering", {}),
        ("BertForTokenClassification", {}),
        ("BertForSequenceClassification", {"num_labels": 1}),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}),
    ],
)
def test_a_checkpoint_is_trained_as_its_own_architecture(tmp_path, capsys, name, settings):
    tiny(name, **settings).save_pretrained(tmp_path)
    assert f": {name}, training" in timed(capsys, tmp_path, "--batch", "2x3-9", "--train")


def test_an_adapter_is_timed_on_its_base(tmp_path, capsys):
    peft = pytest.importorskip("peft")
    tiny("BertModel").save_pretrained(tmp_path / "base")
    base = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=5
    )
    peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(
        tmp_path / "lora"
    )
    title = timed(capsys, tmp_path / "lora", "--batch", "2x9", "--train")
    assert "PeftModelForSequenceClassification" in title
    edit(tmp_path / "lora/adapter_config.json", base_model_name_or_path=str(tmp_path / "moved"))
    assert "moved is neither a folder" in one_line(capsys, "bench", str(tmp_path / "lora"))


@pytest.mark.slow
def test_sentence_transformers_are_timed_through_encode(capsys):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert "SentenceTransformer.encode" in timed(capsys, name, "--batch", "4x5-20")
    assert ": BertModel" in timed(capsys, name, "--batch", "1x8", "--head", "none")


OWN = """
import torch

def both():
    return torch.nn.TransformerEncoderLayer(64, 2, 256), torch.randn(20, 2, 64)

def unsuited():
    return both()[0], {"src": torch.randn(20, 2, 65)}

def alone():
    return both()[0]

def needy(size):
    return size

def neither():
    return "model"
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    yield
    sys.modules.pop("my_net", None)


@pytest.mark.parametrize("name", ["my_net:both", "./my_net.py:both"])
def test_a_function_gives_its_own_model_and_inputs(own, capsys, name):
    assert "TransformerEncoderLayer, inference, bfloat16" in timed(capsys, name, "--dtype", "bf16")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("my_net:absent", "cannot import my_net:absent: module 'my_net' has no attribute"),
        ("my_net.py:absent", "it has no 'absent'"),
        ("no_net:both", "No module named 'no_net'"),
        ("my_net:neither", "must return (model, inputs), and gave a str"),
        ("my_net:needy", "my_net:needy raised TypeError"),
        ("my_net:alone", "have the function return (model, inputs)"),
        ("my_net:unsuited", "the stock model cannot run the batch 20 x 2 x 65: was expecting"),
        ("my_net:both --batch 4x4", "--batch does not apply"),
        ("my_net:both --plot out.doc", "a plot's file must end in one of"),
        ("my_net:both --autocast --dtype fp32", "leave out --dtype fp32"),
    ],
)
def test_a_function_that_cannot_be_timed_gets_one_line(own, capsys, argv, cause):
    assert cause in one_line(capsys, "bench", *argv.split())


def test_a_batch_that_does_not_fit_gets_one_line(tmp_path, capsys):
    family_pair("ViT", "cpu")[0].save_pretrained(tmp_path)
    line = one_line(capsys, "bench", str(tmp_path), "--batch", "10000000000")
    assert "the batch 10000000000 does not fit in" in line
    assert "give the batch as 2," in one_line(capsys, "bench", str(tmp_path), "--batch", "2x9")


def test_memory_that_is_not_free_is_refused_at_once():
    free = int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024
    with memory.within_what_is_free(), pytest.raises(RuntimeError, match="can't allocate"):
        _ = [torch.empty(free // 2, dtype=torch.uint8) for _ in range(4)]


def test_labels_that_cannot_suit_the_config_get_one_line(folder, tmp_path, capsys):
    edit(tmp_path / "config.json", num_labels=0)
    assert "no labels suit a classifier with num_labels=0" in one_line(
        capsys, "bench", folder, "--train", "--random-weights"
    )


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
    assert "\nFused: " in capsys.readouterr().out


def one_line(capsys, *argv):
    capsys.readouterr()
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
