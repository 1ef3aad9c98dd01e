import re

import pytest

import atrpp_jax
from tests import field_tables
from tests.commands import ROOT, results, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_python(code, folder):
    (folder / "example.py").write_text(code)
    return run("example", cwd=folder).stdout


@pytest.mark.slow
def test_the_mixer_in_the_docs_gets_a_signature_and_an_edit_never_reuses_it(tmp_path):
    code = "\n".join(examples("mixer.md")[::3])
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
def test_the_doctor_passes_each_mixer_in_the_docs_without_a_config(tmp_path):
    registered = "atrpp_jax.register_mixer('linear', LinearAttention)"
    (tmp_path / "mine.py").write_text("\n".join([*examples("mixer.md")[:3], registered]))
    printed = run("atrpp_jax", "doctor", "--config=mine.py", cwd=tmp_path).stdout
    assert all(f"{name}: contract" in printed for name in ("gated_average", "linear", "decay"))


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
    (tmp_path / "dyck.py").write_text("\n".join(examples("task.md")[:2]))
    small = ["--config.eval.examples=256", "--config.signature.pairs=8", "--config.train.steps=150"]
    run("atrpp_jax", "run", "--config=dyck.py", *small, cwd=tmp_path)
    assert results(tmp_path / "runs/dyck")[2]["solved"] == "True"
    (row,) = results(tmp_path / "runs/dyck", "signatures.csv")
    assert row["query_score"]


@pytest.mark.slow
def test_the_task_in_the_docs_is_learned_and_its_optional_parts_give_a_signature(tmp_path):
    first, fuller = examples("task.md")[2], examples("reference/task_hooks.md")[0]
    (tmp_path / "copying.py").write_text(first)
    command = ["atrpp_jax", "run", "--config.eval.examples=256"]
    assert "The floor is measured" in run(*command, "--config=copying.py", cwd=tmp_path).stdout
    assert results(tmp_path / "runs/copying")[2]["solved"] == "True"
    (tmp_path / "fuller.py").write_text(f"{first}\n{fuller}")
    run(*command, "--config=fuller.py", "--config.signature.pairs=16", cwd=tmp_path)
    (row,) = results(tmp_path / "runs/fuller", "signatures.csv")
    assert "shift_long" in row and row["query_score"]


@pytest.mark.slow
def test_the_sweep_in_the_docs_gives_its_table(tmp_path):
    config, callback, table = examples("training.md")
    (tmp_path / "study.py").write_text(f"{config}\n{callback}")
    small = ["--config.train.steps=2", "--config.eval.examples=64", "--config.signature.pairs=0"]
    small += ["--config.model.name=transformer", "--config.eval.diagnose=False"]
    assert " 0.003 2 " in run("atrpp_jax", "run", "--config=study.py", *small, cwd=tmp_path).stdout
    assert r"\begin{table}" in run_python(table, tmp_path)


@pytest.mark.slow
def test_the_analysis_examples_run(tmp_path):
    run_python("\n".join(examples("analysis.md")), tmp_path)
    assert (tmp_path / "signatures.pdf").stat().st_size > 1000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles
            ]


def test_the_table_of_fields_says_what_the_code_does():
    """`python -m tests.field_tables` writes it again."""
    assert field_tables.PAGE.read_text() == field_tables.page()


def test_the_api_reference_has_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text()
    listed = re.findall(r"^(?:\.\. auto\w+:: |## atrpp_jax\.)(\w+)", text, re.MULTILINE)
    assert set(atrpp_jax.__all__) - set(listed) == {"SHARED"} and "`SHARED`" in text


def test_the_manual_stays_short():
    words = {page.name: len(page.read_text().split()) for page in PAGES if is_read(page)}
    assert words["README.md"] + words["mixer.md"] + words["profile.md"] < 3000
    assert sum(words.values()) < 20_000


def is_read(page):
    return page.parent.name != "reference"
