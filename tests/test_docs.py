import re

import pytest

import atrpp_jax
from tests import reference_pages
from tests.commands import ROOT, results, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_python(code, folder):
    (folder / "example.py").write_text(code)
    return run("example", cwd=folder).stdout


@pytest.mark.slow
def test_the_mixer_in_the_docs_gets_a_signature_and_an_edit_never_reuses_it(tmp_path):
    code = examples("extending.md")[0]
    (tmp_path / "my_config.py").write_text(code)
    command = ["experiments.run", "--config=my_config.py", "--config.signature.pairs=8"]
    command += ["--config.eval.examples=256", "--config.eval.sparse_examples=256"]
    run(*command, cwd=tmp_path)
    (row,) = results(tmp_path / "runs/my_config", "signatures.csv")
    assert row["model"] == "gated_average" and float(row["edited_score"]) > 0.9
    assert results(tmp_path / "runs/my_config")[2]["solved"] == "True"
    (tmp_path / "my_config.py").write_text(code.replace("(1 - keep) *", "(2 - keep) *"))
    assert "model.source" in run(*command, cwd=tmp_path, code=2).stderr


@pytest.mark.slow
def test_the_docs_patch_a_plain_linen_model(tmp_path):
    embed, attention, _ = run_python(examples("patching.md")[-1], tmp_path).splitlines()
    restored = [
        [abs(float(x)) for x in re.findall(r"-?\d+\.\d*", line)] for line in (embed, attention)
    ]
    assert restored == [[0, 1, 0, 0], [0, 0, 0, 1]]


@pytest.mark.slow
def test_the_docs_patch_a_circuit_by_hand(tmp_path):
    assert "'keys'" in run_python(examples("patching.md")[0], tmp_path)
    assert (tmp_path / "attention.pdf").stat().st_size > 1000


@pytest.mark.slow
def test_the_docs_take_a_trained_model_apart(tmp_path):
    assert run_python(examples("patching.md")[1], tmp_path).split("\n")[:2] == ["(32, 3)"] * 2
    assert (tmp_path / "heads.pdf").stat().st_size > 1000


@pytest.mark.slow
def test_the_generator_in_the_docs_is_learned_and_gets_a_signature(tmp_path):
    (tmp_path / "dyck.py").write_text("\n".join(examples("own_task.md")[:2]))
    small = ["--config.eval.examples=256", "--config.signature.pairs=8", "--config.train.steps=150"]
    run("atrpp_jax", "run", "--config=dyck.py", *small, cwd=tmp_path)
    assert results(tmp_path / "runs/dyck")[2]["solved"] == "True"
    (row,) = results(tmp_path / "runs/dyck", "signatures.csv")
    assert row["query_score"]


@pytest.mark.slow
def test_the_task_in_the_docs_is_learned_and_its_optional_parts_give_a_signature(tmp_path):
    first, fuller = examples("own_task.md")[2:4]
    (tmp_path / "copying.py").write_text(first)
    command = ["atrpp_jax", "run", "--config.eval.examples=256"]
    assert "The floor is measured" in run(*command, "--config=copying.py", cwd=tmp_path).stdout
    assert results(tmp_path / "runs/copying")[2]["solved"] == "True"
    (tmp_path / "fuller.py").write_text(f"{first}\n{fuller}")
    run(*command, "--config=fuller.py", "--config.signature.pairs=16", cwd=tmp_path)
    (row,) = results(tmp_path / "runs/fuller", "signatures.csv")
    assert "shift_long" in row and row["query_score"]


@pytest.mark.slow
def test_the_analysis_examples_run(tmp_path):
    run_python("\n".join(examples("analysis.md")), tmp_path)
    assert (tmp_path / "signatures.pdf").stat().st_size > 1000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles
            ]


@pytest.mark.parametrize("name", reference_pages.PAGES)
def test_a_reference_page_says_what_the_code_does(name):
    """`python -m tests.reference_pages` writes them again."""
    assert (ROOT / "docs" / name).read_text() == reference_pages.page(name)


def test_the_api_reference_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    headings = re.findall(r"^#+ (?:atrpp_jax\.)?(\w+)$", text, re.MULTILINE)
    assert set(atrpp_jax.__all__) - set(headings) == {"SHARED"} and "`SHARED`" in text
