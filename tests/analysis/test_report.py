import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from atrpp_jax import storage
from tests.analysis.conftest import edit, trial_files
from tests.commands import results, run

LABELS = ["<script>console.error('ran')</script>", "=1+1"]
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_works_offline_sorts_and_keeps_names_as_text(workdir, tmp_path):
    for path, label in zip(trial_files(workdir), LABELS, strict=False):
        edit(path, lambda record, label=label: record["config"].update(label=label))
    run("experiments.report", workdir, f"--output={tmp_path}/out")
    assert {f"{LABELS[0]} (tuned)", "'=1+1 (tuned)"} <= {
        row["variant"] for row in results(tmp_path / "out")
    }

    address, problems = (tmp_path / "out/report.html").as_uri(), []
    with sync_playwright() as driver:
        options = {
            "executable_path": shutil.which("chromium"),
            "chromium_sandbox": os.getuid() != 0,
        }
        page = driver.chromium.launch(args=QUIET, **options).new_page(offline=True)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request",
            lambda sent: sent.url.startswith(("data:", address)) or problems.append(sent.url),
        )
        page.goto(address)
        assert all(label in page.inner_text("#answer") for label in LABELS)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        with page.expect_download() as download:
            page.get_by_text("Download as PDF").first.click()
        assert download.value.path().read_bytes().startswith(b"%PDF")
        table = page.locator("table").filter(has_text="outcome")
        assert not table.is_visible()
        page.get_by_text("Tables of every variant and seed").click()
        for descending in (False, True):
            table.get_by_text("test accuracy").click()
            column = [float(cell) for cell in table.locator("td:nth-child(3)").all_inner_texts()]
            assert len(column) == 6 and column == sorted(column, reverse=descending)
    assert not problems


@pytest.mark.slow
def test_a_thousand_trials_give_a_small_page(workdir, tmp_path):
    sources = [path.parent for path in trial_files(workdir)]
    for index in range(1000):
        source, folder = sources[index % 6], tmp_path / f"large/trials/{index}"
        shutil.copytree(
            source, folder, copy_function=os.link, ignore=shutil.ignore_patterns("trial.json")
        )
        record = storage.read_record(source / "trial.json")
        record["config"]["train"]["learning_rate"] = 1e-4 * 1.04 ** (index // 6)
        storage.write_record(folder / "trial.json", record)
    run("experiments.report", tmp_path / "large")
    assert len(results(tmp_path / "large")) == 6000
    assert (tmp_path / "large/report.html").stat().st_size < 20e6


@pytest.mark.slow
def test_figures_and_the_summary_become_files_of_their_own(workdir):
    run("experiments.report", workdir, "--figures=pdf")
    for name in ("learning-curves", "certificates", "accuracy-on-each-split"):
        assert (workdir / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    summary, trials = results(workdir, "summary.csv"), results(workdir)
    assert len(summary) == 2 * 6
    for row in summary:
        same = [x for x in trials if (x["variant"], x["split"]) == (row["variant"], row["split"])]
        assert float(row["mean"]) == pytest.approx(sum(float(x["accuracy"]) for x in same) / 3)


def test_a_folder_without_trials_is_refused(tmp_path):
    assert "holds no trials" in run("experiments.report", tmp_path, code=2).stderr
