"""The real client, against an emulator of Google Cloud Storage."""

import asyncio
import itertools
import shutil
import signal
from types import SimpleNamespace

import pytest

import atrpp_jax
from atrpp_jax import InputError, storage
from atrpp_jax.storage import buckets
from experiments import EXAMPLE_RESULTS
from tests.commands import FLIPFLOP, run, start, wait_until
from tests.running import emulated_bucket

WORKDIR = f"gs://{emulated_bucket.NAME}/a run"
FAULTS = (429, 503, "cut before", "cut after", "cut midway")
IMPATIENT_CONFIG = """
import asyncio
from types import SimpleNamespace

from gcsfs import retry

from experiments.configs.flipflop import get_config

retry.asyncio = SimpleNamespace(sleep=lambda _: asyncio.sleep(0))
"""


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    with emulated_bucket.serving(tmp_path) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        buckets.client.cache_clear()
        yield proxy
    type(buckets.client()).clear_instance_cache()
    buckets.client.cache_clear()


@pytest.fixture
def impatient(proxy, monkeypatch):
    """The client does not wait between its tries."""
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    return proxy


@pytest.mark.parametrize("fault", FAULTS)
def test_every_operation_outlasts_a_fault_and_never_takes_one_for_an_answer(impatient, fault):
    folder, data = storage.absolute(WORKDIR), bytes(range(256)) * 100
    steps = [
        (lambda: storage.write_bytes(folder / "a/b", data), None),
        (lambda: storage.write_bytes(folder / "c", b""), None),
        (lambda: storage.exists(folder / "a/b"), True),
        (lambda: storage.exists(folder / "d"), False),
        (lambda: storage.is_folder(folder / "a"), True),
        (lambda: storage.list_folder(folder), [folder / "a", folder / "c"]),
        (lambda: storage.list_folder(folder / "c"), []),
        (lambda: storage.read_folder(folder), {"a/b": data, "c": b""}),
        (lambda: storage.remove_folder(folder / "a"), None),
        (lambda: storage.list_folder(folder), [folder / "c"]),
    ]
    for step, expected in steps:
        impatient.fault = lambda *_: fault
        with pytest.raises(OSError, match="the storage failed"):
            step()
        first = [fault, fault]
        impatient.fault = lambda *_, first=first: first.pop() if first else None
        assert step() == expected and not first


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_one_line_at_once(proxy, status):
    proxy.fault = lambda *_: status
    with pytest.raises(InputError, match="no Google credentials were found; run `gcloud auth"):
        atrpp_jax.load(WORKDIR)
    assert proxy.faults[status] <= 3


def test_a_misspelt_bucket_is_named(proxy):
    with pytest.raises(InputError, match="no such bucket"):
        storage.write_bytes(storage.absolute("gs://resluts/run/file"), b"data")


def test_a_run_without_credentials_is_refused_before_any_request(proxy, tmp_path):
    nowhere = {"CLOUDSDK_CONFIG": str(tmp_path), "HOME": str(tmp_path), "NO_GCE_CHECK": "true"}
    nowhere |= {"FSSPEC_GCS_ENDPOINT_URL": proxy.environment["STORAGE_EMULATOR_HOST"]}
    proxy.fault = lambda *_: 401
    nowhere |= {"GOOGLE_APPLICATION_CREDENTIALS": "", "STORAGE_EMULATOR_HOST": ""}
    refused = run("experiments.run", *FLIPFLOP, f"--workdir={WORKDIR}", env=nowhere, code=2)
    (line,) = refused.stderr.splitlines()
    assert "no Google credentials" in line and "application-default login" in line
    assert not proxy.faults


def test_results_and_their_archive_load_from_a_bucket(proxy, tmp_path):
    folder = storage.absolute(WORKDIR)
    storage.write_folder(folder, storage.read_folder(storage.absolute(EXAMPLE_RESULTS)))
    archive = shutil.make_archive(str(tmp_path / "results"), "zip", EXAMPLE_RESULTS)
    storage.write_bytes(
        folder.parent / "results.zip", storage.read_bytes(storage.absolute(archive))
    )
    expected = atrpp_jax.load(EXAMPLE_RESULTS)
    for results in map(atrpp_jax.load, (folder, folder.parent / "results.zip")):
        assert results.table.equals(expected.table) and results.curves.equals(expected.curves)
        assert results.references().keys() == expected.references().keys()


@pytest.mark.slow
def test_a_run_is_killed_and_resumes_through_faults_with_nothing_lost(proxy, tmp_path):
    (tmp_path / "impatient.py").write_text(IMPATIENT_CONFIG)
    flags = [f"--config={tmp_path}/impatient.py", *FLIPFLOP[1:]]
    flags += ["--config.train.steps=100", "--config.train.validate_every=10"]
    command = ["experiments.run", *flags, f"--workdir={WORKDIR}"]
    run("experiments.run", *flags, f"--workdir={tmp_path}/disk", devices=1)

    killed = start(*command, devices=1)
    try:
        wait_until(lambda: any(name.endswith("40/complete") for name in proxy.objects()))
        killed.send_signal(signal.SIGSTOP)
        assert "is working in it" in run(*command, devices=1, code=2).stderr
    finally:
        killed.kill()
        killed.communicate()
    assert "a run/report.html" not in proxy.objects()

    faults, requests = itertools.cycle(FAULTS), itertools.count(1)
    proxy.fault = lambda *_: None if next(requests) % 20 else next(faults)
    run(*command, devices=1)
    assert proxy.faults.keys() == set(FAULTS)

    proxy.fault = lambda *_: None
    remote, local = atrpp_jax.load(WORKDIR), atrpp_jax.load(tmp_path / "disk")
    assert remote.table.equals(local.table) and remote.curves.equals(local.curves)
    assert not remote.notes_on_files() and "a run/report.html" in proxy.objects()
    assert not [name for name in proxy.objects() if "/leases/" in name]
    printed = run("experiments.report", WORKDIR, f"--output={tmp_path}/page").stdout
    assert printed.startswith(f"{local}\n")
    (folder,) = remote.folders.values()
    assert atrpp_jax.load_model(folder).step == 100


def test_an_object_keeps_its_last_byte_whatever_that_is(proxy):
    path = storage.absolute(WORKDIR) / "file"
    for data in (b"", b"data\r", b"data\n", b"data\r\n", b"\r\ndata"):
        storage.write_bytes(path, data)
        assert storage.read_bytes(path) == data
