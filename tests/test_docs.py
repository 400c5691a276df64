"""The docs' code, signatures, links and tables of figures."""

import ast
import inspect
import json
import re

import pytest
import torch
import transformers

import transformer_kernels as tk
from benchmarks import report, targets
from transformer_kernels import cli
from transformer_kernels.engine.state import state_of

from .support import compiling  # noqa: F401  (a page names the backend, which this registers)
from .support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RESULTS = sorted(report.RESULTS.glob("*.json"))


API = (ROOT / "docs/api.md").read_text()


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# The code of these needs real checkpoints, and is run with the examples.
WITH_CHECKPOINTS = ("README.md", "recipes.md")


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if code_of(x) and x.name not in WITH_CHECKPOINTS],
    ids=lambda x: x.name,
)
def test_a_pages_code_runs_from_top_to_bottom(page):
    if page.name == "quantised.md":
        pytest.importorskip("torchao")
    names = {"__name__": "manual"}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), names)
    assert names["tk"] is tk


def test_the_printed_plan_is_that_of_a_layer_of_bert():
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=8)
    model = tk.accelerate(transformers.BertModel(config).eval())
    model(torch.zeros(2, 8, dtype=torch.long))
    plan = state_of(model.encoder.layer[0]).latest.plan
    assert f"```text\n{plan}\n```" in (ROOT / "docs/architecture.md").read_text()


@pytest.mark.any_version
def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.(?:py|json))`", (ROOT / "docs/architecture.md").read_text())
    folders = [ROOT / "transformer_kernels", ROOT / "tests"]
    real = [path.as_posix() for folder in folders for path in folder.rglob("*.*")]
    assert len(named) > 40
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in real)] == []


@pytest.mark.any_version
def test_the_documented_signatures_are_the_real_ones():
    documented = dict(re.findall(r"^(?:\| )?`(\w+)\((.*?)\)`", API, re.MULTILINE))
    documented.pop("activation", None)
    assert len(documented) >= 6
    for name, parameters in documented.items():
        real = inspect.signature(getattr(tk.functional, name, None) or getattr(tk.nn, name))
        bare = [x.replace(annotation=x.empty) for x in real.parameters.values()]
        written = ast.unparse(ast.parse(f"def _({parameters}): pass").body[0].args)
        assert f"({written})" == str(inspect.Signature(bare))


@pytest.mark.any_version
@pytest.mark.parametrize(
    ("command", "page"), [("bench", "own_model"), ("check", "checking"), ("tune", "tuning")]
)
def test_the_documented_options_are_the_commands(capsys, command, page):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    texts = (capsys.readouterr().out, (ROOT / f"docs/{page}.md").read_text())
    real, documented = (set(re.findall(r"--\w[\w-]+", x)) for x in texts)
    assert documented == real - {"--help"}


@pytest.mark.any_version
def test_the_documented_make_targets_exist():
    manual = "".join(page.read_text() for page in PAGES)
    named = set(re.findall(r"(?:`|^)make ([a-z-]+)", manual, re.MULTILINE))
    real = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert "test" in named and named <= set(real)


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.any_version
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


@pytest.mark.any_version
@pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
def test_each_page_of_results_holds_the_stored_ones(path):
    stored = json.loads(path.read_text())
    assert (report.PAGES / f"{path.stem}.md").read_text() == report.page(stored, path.stem)
    assert {row["group"] for row in stored["rows"]} <= report.TITLES.keys()


README = PAGES[0].read_text()
SPEED_UP = re.compile(r"\b\d+(?:\.\d+)?[x\u00d7](?!\w)")

# The first cell of each row of the README's table, and its group and work in the stored results.
TABLE_ROWS = {
    "BERT-base inference, 1 x 32 tokens": ("inference", "BERT-base, 1 x 32, fp32"),
    "BERT-base inference, 8 x 128": ("inference", "BERT-base, 8 x 128, fp32"),
    "The same in bf16": ("inference", "BERT-base, 8 x 128, bf16"),
    "BERT-base inference, 8 sequences of 16 to 256": ("inference", "BERT-base, 8 x 16-256, fp32"),
    "BERT-base fine-tuning with AdamW, 8 sequences of 16 to 128": (
        "fine_tuning",
        "BERT-base, 8 x 16-128, fp32",
    ),
    "The same under bf16 autocast": ("fine_tuning", "BERT-base, 8 x 16-128, autocast"),
    "SmolLM2-135M training, 2 x 512, fused loss": (
        "training",
        "SmolLM2-135M, 2 x 512, fp32, fused_loss",
    ),
    "GPT-2 generation, 32 + 64 tokens": ("generation", "GPT-2, 32 + 64 tokens, fp32"),
    "SmolLM2-135M generation, the same": ("generation", "SmolLM2-135M, 32 + 64 tokens, fp32"),
    **{
        label: ("quantised", f"SmolLM2-135M, 32 + 64 tokens, {kind}")
        for kind, label in (
            ("bf16", "The same in bf16: 269 MB, and llama.cpp's 269"),
            ("int8", "The same in int8: 164 MB, and llama.cpp's 143 †"),
            ("NF4", "The same in NF4: 112 MB, and llama.cpp's 90 †"),
        )
    },
    "Qwen3-MoE generation, 2 layers of width 1,024, 8 of 32 experts": (
        "recent",
        "Qwen3-MoE, 2 layers of 1024, fp32, generation",
    ),
}
# The words that follow each figure of the prose, and the row whose gain over eager it is.
PROSE_ROWS = {
    "at 8 x 128": ("inference", "BERT-base without the AMD-only products, 8 x 128, fp32"),
    "on the ragged batch": (
        "inference",
        "BERT-base without the AMD-only products, 8 x 16-256, fp32",
    ),
}


@pytest.fixture(scope="module")
def measured():
    stored = json.loads((report.RESULTS / f"{report.HEADLINE}.json").read_text())
    return {(row["group"], row["work"]): row for row in stored["rows"]}


def over_eager(row):
    return f"{targets.over('eager$')(row):.2f}x"


def over_the_fastest_peer(row):
    peers = targets.times(row)
    name = min(peers, key=peers.get)
    if name == "eager" and targets.times(row, "compile"):
        name = "eager, which beats compile"
    return f"{targets.over('')(row):.2f}x {name.replace('compile', '`torch.compile`')}"


def wrong_figures(readme, measured):
    """Says what each wrong claim should be, and names each figure that is tied to no row."""
    rest = " ".join(readme.split())  # the prose may be wrapped anywhere
    claims = {
        rf"\| {re.escape(label)} \|[^|]*\|[^|]*\|": (
            f"| {label} | {over_the_fastest_peer(measured[key])} | {over_eager(measured[key])} |"
        )
        for label, key in TABLE_ROWS.items()
    }
    for words, key in PROSE_ROWS.items():
        claims[f"{SPEED_UP.pattern} {re.escape(words)}"] = f"{over_eager(measured[key])} {words}"

    faults = []
    for pattern, right in claims.items():
        if (found := re.findall(pattern, rest)) != [right]:
            faults.append(f"{' '.join(found) or 'a missing claim'} should be: {right}")
        rest = re.sub(pattern, "", rest)
    return faults + [f"{x} is in neither TABLE_ROWS nor PROSE_ROWS" for x in SPEED_UP.findall(rest)]


@pytest.mark.any_version
def test_each_figure_of_the_readme_is_that_of_its_own_row(measured):
    faults = wrong_figures(README, measured)
    assert not faults, "\n".join(faults)


@pytest.mark.any_version
def test_the_readme_gives_both_sizes_beside_llama_cpp(measured):
    sizes = {label: measured[key].get("weights_mb") for label, key in TABLE_ROWS.items()}
    assert sum(map(bool, sizes.values())) == README.count("x llama.cpp") > 0
    for label in filter(sizes.get, sizes):
        ours, theirs = sizes[label].values()
        assert f"{ours:.0f} MB, and llama.cpp's {theirs:.0f}" in label


@pytest.mark.any_version
def test_a_made_up_figure_or_another_rows_is_rejected_and_the_right_one_given(measured):
    if wrong_figures(README, measured):
        pytest.skip("the README's own figures must be right first")
    figures = list(SPEED_UP.finditer(README))
    assert len(figures) == 2 * len(TABLE_ROWS) + len(PROSE_ROWS)
    for figure in figures:
        for other in {"9.99x", *(x[0] for x in figures)} - {figure[0]}:
            readme = README[: figure.start()] + other + README[figure.end() :]
            (fault,) = wrong_figures(readme, measured)
            assert figure[0] in fault.partition("should be")[2]


@pytest.mark.any_version
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (r"(generation, 32 [^|]*\| \S+) [^|]*", r"\1 ONNX Runtime ", "ONNX Runtime .* should be"),
        (r"\| GPT-2 generation", "| GPT-3 generation", "a missing claim should be: . GPT-2"),
        (r"## Manual", "It is 2x as fast.", "2x is in neither"),
    ],
    ids=["another peer", "another work", "a new figure"],
)
def test_a_claim_that_no_row_supports_is_rejected(measured, old, new, fault):
    assert re.search(fault, "\n".join(wrong_figures(re.sub(old, new, README), measured)))
