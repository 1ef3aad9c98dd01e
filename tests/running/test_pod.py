"""What a pod does, shown by planning, by lowering and on CPU processes."""

import collections
import json
import socket
from pathlib import Path

import numpy as np
import pytest

from atrpp_jax.running.plan import Machine, make_plan
from tests.commands import FLIPFLOP, run, start
from tests.running import pod_worker


def test_a_thousand_trials_of_four_architectures_fill_256_chips_evenly():
    trials = pod_worker.trials(["transformer", "mamba2", "gla", "lstm"])
    groups = make_plan(trials, Machine.of_accelerators(hosts=64, devices=4, memory_gb=16))
    planned = [trial.identity for group in groups for trial in group.trials]
    assert len(planned) == len(set(planned)) == 1000
    by_host = collections.Counter(group.worker for group in groups for _ in group.trials)
    assert collections.Counter(by_host.values()) == {16: 40, 15: 24}
    assert {(group.layout.shared_by, group.layout.per_device) for group in groups} == {("none", 1)}


@pytest.mark.slow
def test_the_step_lowers_for_256_chips_and_only_a_shared_batch_makes_them_talk():
    printed = run("tests.running.pod_worker", devices=256).stdout
    assert json.loads(printed) == {"none": [256, False], "hosts": [256, True]}


@pytest.mark.slow
def test_four_processes_of_64_devices_each_train_a_quarter_of_a_thousand_trials():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        start("tests.running.pod_worker", f"{address},4,{index}", devices=64) for index in range(4)
    ]
    try:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    reports = [json.loads(text.splitlines()[-1]) for text in printed]
    assert list(map(len, reports)) == [250] * 4
    losses = {name: loss for report in reports for name, loss in report.items()}
    assert len(losses) == 1000 and len(set(losses.values())) > 900


COUNTING = """
import jax

from atrpp_jax.interventions import cone
from experiments.configs.flipflop import get_config

patch_layers = cone.patch_layers


def counted(model, params, pairs, *arguments):
    print(f"patching {len(pairs.answer)} pairs", flush=True)
    return patch_layers(model, params, pairs, *arguments)


cone.patch_layers = counted
"""


@pytest.mark.slow
def test_two_hosts_each_patch_half_the_pairs_and_get_the_signature_of_one(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    flags = [f"--config={tmp_path}/counting.py", *FLIPFLOP[1:], f"--workdir={tmp_path}/run"]
    flags += ["--config.train.steps=30", "--config.signature.pairs=9"]
    said = run("launch.submit", *flags, devices=1).stderr
    assert "1 cpu device(s), as host 1 of 2" in said
    logs = [path.read_text().splitlines() for path in tmp_path.glob("run/launch/*.log")]
    first, second = ([line for line in log if line.startswith("patching")] for log in logs)
    assert first == second and set(first) == {"patching 5 pairs"}

    (arrays,) = tmp_path.glob("run/trials/*/signature-*.npz")
    shared = dict(np.load(arrays))
    arrays.with_suffix(".json").unlink()
    assert "patching 9 pairs" in run("experiments.run", *flags, devices=1).stdout
    alone = dict(np.load(arrays))
    assert shared.keys() == alone.keys()
    for name in alone:
        np.testing.assert_allclose(shared[name], alone[name], atol=1e-5, err_msg=name)


FAILING = """
import jax

from atrpp_jax.interventions.signature import measurement
from experiments.configs.flipflop import get_config

if jax.process_index() == 1:
    measurement._reduce = None
"""


@pytest.mark.slow
def test_host_0_measures_alone_if_another_fails_between_two_patches(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    flags = [f"--config={tmp_path}/failing.py", *FLIPFLOP[1:], f"--workdir={tmp_path}/run"]
    run("launch.submit", *flags, "--config.train.steps=30", "--config.signature.pairs=9", devices=1)
    assert list(tmp_path.glob("run/trials/*/signature-*.npz"))


@pytest.mark.skipif(any(Path("/dev").glob("nvidia?")), reason="JAX may find this GPU")
def test_jaxs_warning_that_it_fell_back_to_the_cpu_is_shown(tmp_path):
    (tmp_path / "unused_gpu.py").write_text(
        "from jax._src import hardware_utils\n"
        "from experiments.configs.flipflop import get_config\n"
        "hardware_utils.has_visible_nvidia_gpu = lambda: True\n"
    )
    flags = ["--config=unused_gpu.py", "--platform=gpu"]
    said = run("experiments.run", *flags, cwd=tmp_path, env={"JAX_PLATFORMS": ""}, code=2).stderr
    warning, error = said.splitlines()
    assert warning.startswith("warning: An NVIDIA GPU may be present") and "[cuda]" in error
