import jax
import numpy as np
import pytest
import torch
from flax import traverse_util

import atrpp_jax
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.layers import training_streams
from tests.references import torch_modules
from tests.references.zoo import attention, convolutions, recurrences, routing

WIDTH, TIME = 8, 8
LAYERS = {
    name: kind
    for source in (attention, convolutions, recurrences, routing)
    for name, kind in vars(source).items()
    if isinstance(kind, type) and issubclass(kind, torch.nn.Module) and name != "GrowingRotary"
}
LAYERS["NanoAttention"] = lambda width: attention.NanoAttention(attention.GPTConfig(width))
# A loop over tokens is unrolled, and shows all that it can in a few steps.
LOOPS = ("RecurrentGLA", "MinimalMamba", "Slots", "DenseStateSpace", "GatedDelta")
LAYERS |= {
    name: getattr(torch_modules, name)
    for name in ("Attention", "Diagonal", "Encoder", "GatedDelta", "LongConvolution")
}


def as_in_flax(module, tensors):
    """A tensor for each of the module's trained parameters, in the tree that the docs describe."""
    flat = {}
    for name, tensor in tensors.items():
        owner, _, own = name.rpartition(".")
        is_kernel = own == "weight" and isinstance(module.get_submodule(owner), torch.nn.Linear)
        path = name.removesuffix("weight") + "kernel" if is_kernel else name
        flat[path] = (tensor.T if is_kernel else tensor).numpy(force=True)
    return {"params": {"torch": traverse_util.unflatten_dict(flat, sep=".")}}


def in_pytorch(module, weights, x, training):
    inputs = torch.tensor(x, requires_grad=True)
    outputs = module.train(training)(inputs)
    y = outputs[0] if isinstance(outputs, tuple) else outputs
    loss = y.sin().sum()
    if training and hasattr(module, "get_auxiliary_loss"):
        loss = loss + module.get_auxiliary_loss()
    elif training:
        loss = loss + getattr(module, "aux_loss", 0)
    by_x, *rest = torch.autograd.grad(loss, [inputs, *weights.values()], materialize_grads=True)
    # JAX's gradient by a complex number is the conjugate of PyTorch's.
    by_weights = {name: gradient.conj() for name, gradient in zip(weights, rest, strict=True)}
    return (as_in_flax(module, by_weights), by_x.numpy()), y.numpy(force=True)


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients_equal_those_of_pytorch_in_both_modes(name):
    torch.manual_seed(1)
    module = LAYERS[name](WIDTH)
    weights = {key: one for key, one in module.named_parameters() if one.requires_grad}
    mixer = atrpp_jax.from_torch(LAYERS[name])(ModelConfig(width=WIDTH))
    x = np.random.RandomState(0).randn(2, 3 if name in LOOPS else TIME, WIDTH).astype(np.float32)

    def loss(variables, x, training):
        streams = training_streams(jax.random.key(0)) if training else {}
        (y, _), sown = mixer.apply(variables, x, None, rngs=streams, mutable="losses")
        return jax.numpy.sin(y).sum() + sum(jax.tree.leaves(sown)), y

    gradients = jax.grad(loss, (0, 1), has_aux=True)
    both = jax.jit(lambda *inputs: [gradients(*inputs, mode) for mode in (False, True)])
    ours = both(as_in_flax(module, weights), x)
    theirs = [in_pytorch(module, weights, x, mode) for mode in (False, True)]

    def compare(path, found, expected):
        assert np.isfinite(expected).all()
        tolerance = 1e-4 * max(abs(expected).max(), 0.1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=str(path))

    jax.tree.map_with_path(compare, ours, theirs)
