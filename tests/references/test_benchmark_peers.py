"""The benchmark's peers train models like ours, and a CUDA graph is recorded as PyTorch asks."""

import contextlib
import dataclasses
import importlib
import sys
from unittest import mock

import jax
import numpy as np
import pytest
import torch

from atrpp_jax.models import costs
from atrpp_jax.running.resolve.assembly import assemble
from benchmarks import torch_training, torch_transformer, transformers_layers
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


@pytest.mark.parametrize("config", [workloads.MAMBA2, workloads.GATED_DELTANET])
def test_a_layer_of_transformers_has_as_many_parameters_as_ours(config):
    sizes = torch_training.Sizes(**workloads.sizes(workloads.Workload(config)))
    model = torch_training.Model(transformers_layers.blocks(sizes, 33), sizes)
    theirs = sum(x.numel() for x in model.parameters())
    assert theirs == costs.parameter_count(assemble(workloads.TASK, config)[1])


def test_with_our_weights_the_pytorch_transformer_gives_our_logits():
    config = dataclasses.replace(workloads.TRANSFORMER, layers=2, width=16, heads=2)
    _, ours, params = workloads.build(config)
    weights = [params["embedding"]["table"]]  # In the order of the peer's parameters.
    for block in (params["blocks_0"], params["blocks_1"]):
        mixer, mlp = block["mixer"], block["mlp"]
        inputs = np.concatenate([mixer[name]["kernel"].T for name in ("query", "key", "value")])
        weights += [block["mixer_norm"]["scale"], inputs, mixer["output"]["kernel"].T]
        weights += [block["mlp_norm"]["scale"], mlp["input"]["kernel"].T, mlp["input"]["bias"]]
        weights += [mlp["output"]["kernel"].T]
    weights += [params["final_norm"]["scale"], params["readout"]["kernel"].T]
    sizes = torch_training.Sizes(**workloads.sizes(workloads.Workload(config)))
    theirs = torch_training.Model(torch_transformer.blocks(sizes), sizes)
    for parameter, weight in zip(theirs.parameters(), weights, strict=True):
        parameter.data = torch.tensor(weight)
    tokens = np.random.default_rng(0).integers(sizes.tokens, size=(2, sizes.time))
    expected = jax.jit(ours.apply)({"params": params}, tokens)[:, -1]
    np.testing.assert_allclose(theirs(torch.tensor(tokens)).detach(), expected, atol=1e-4)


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
