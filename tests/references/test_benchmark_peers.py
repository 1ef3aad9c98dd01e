"""The benchmark's peers train models like ours, and a CUDA graph is recorded as PyTorch asks."""

import contextlib
import importlib
import sys
from unittest import mock

import pytest
import torch

from atrpp_jax.models import costs
from atrpp_jax.running.resolve.assembly import assemble
from benchmarks import torch_training, torch_transformer
from experiments.benchmarks import workloads
from tests.references.without_gpu import fla_layers


@pytest.fixture
def fla_blocks(monkeypatch):
    """With fla's own layers, and mocks for their kernels."""
    layers = mock.Mock(
        GatedDeltaNet=fla_layers("gated_deltanet").GatedDeltaNet,
        GatedLinearAttention=fla_layers("gla").GatedLinearAttention,
        KimiDeltaAttention=fla_layers("kda").KimiDeltaAttention,
    )
    monkeypatch.setitem(sys.modules, "fla.layers", layers)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", mock.Mock())
    yield importlib.import_module("benchmarks.fla_layers").blocks
    del sys.modules["benchmarks.fla_layers"]


@pytest.mark.parametrize("mixer", ["transformer", "gated_deltanet", "gla", "kda"])
def test_a_peer_has_as_many_parameters_as_our_long_model(mixer, fla_blocks):
    workload = workloads.long_workload(mixer)
    sizes = torch_training.Sizes(**workloads.sizes(workload))
    blocks = torch_transformer.blocks if mixer == "transformer" else fla_blocks
    theirs = sum(x.numel() for x in torch_training.Model(blocks(sizes), sizes).parameters())
    gate_biases = sizes.layers * sizes.width if mixer == "kda" else 0  # Kimi's own code has none.
    assert theirs - gate_biases == costs.parameter_count(assemble(workload.task, workload.model)[1])


def test_a_graph_is_recorded_once_after_plain_calls_and_then_only_replayed(monkeypatch):
    events = []

    @contextlib.contextmanager
    def recording(*_, **__):
        events.append("[")
        yield
        events.append("]")

    cuda = mock.MagicMock()
    cuda.graph = mock.create_autospec(torch.cuda.graph, side_effect=recording)
    cuda.CUDAGraph = lambda: mock.Mock(replay=lambda: events.append("r"))
    monkeypatch.setattr(torch_training, "torch", mock.Mock(cuda=cuda))
    graphed = torch_training.Graphed(lambda: events.append("c") or len(events))
    assert graphed() == graphed() == 5
    assert "".join(events) == "ccc[c]rr"
