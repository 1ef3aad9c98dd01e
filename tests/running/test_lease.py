import threading
import time

import pytest

from atrpp_jax import InputError, storage
from atrpp_jax.storage import lease as leases
from atrpp_jax.storage.lease import lease
from tests.commands import wait_until


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    return storage.absolute(tmp_path)


def foreign(workdir, **fields):
    record = {"plan": "a", "worker": 0, "host": "elsewhere", "space": "", "pid": 1, "born": 0}
    storage.write_json(workdir / "leases/other.json", {**record, "renewed": time.time(), **fields})


def test_only_other_workers_of_one_plan_may_share_a_workdir(workdir):
    with lease(workdir, "a", 0), lease(workdir, "a", 1):
        for plan, worker in (("a", 0), ("b", 2)):
            with pytest.raises(InputError, match="is working in it"), lease(workdir, plan, worker):
                pass
    assert not list((workdir / "leases").iterdir())


def test_another_hosts_lease_holds_only_while_it_is_renewed(workdir):
    done = threading.Event()

    def renew():
        while not done.wait(0.01):
            foreign(workdir)

    foreign(workdir)
    thread = threading.Thread(target=renew)
    thread.start()
    try:
        with pytest.raises(InputError, match="on elsewhere"), lease(workdir, "a", 0):
            pass
    finally:
        done.set()
        thread.join()
    with lease(workdir, "a", 0):
        assert not (workdir / "leases/other.json").exists()


def test_a_holder_learns_that_its_lease_was_taken(workdir):
    with lease(workdir, "a", 0) as lost:
        while not lost.wait(0.02):
            for path in (workdir / "leases").glob("[!.]*.json"):
                path.unlink(missing_ok=True)
    assert lost.is_set()


@pytest.mark.parametrize("request_kind", ["info", "wb"])
def test_the_renewer_outlasts_an_outage(workdir, bucket, monkeypatch, request_kind):
    refusals = iter(range(4))
    with lease(storage.absolute("gs://bucket/run"), "a", 0) as lost:
        monkeypatch.setattr(
            bucket,
            "failing",
            staticmethod(lambda kind, _: kind == request_kind and next(refusals, None) is not None),
        )
        wait_until(lambda: not refusals.__length_hint__() or lost.is_set(), 60)
        before = len(bucket.written)
        wait_until(lambda: len(bucket.written) > before or lost.is_set(), 60)
    assert not lost.is_set()
