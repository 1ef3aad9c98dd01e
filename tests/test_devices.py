import runpy

import jax
import numpy as np
import pytest

from atrpp_jax import devices

OPTIONS = ("COMPILE_MODEL", "COMPILE_QUICKLY", "COMPILE_SAMPLER", "COMPILE_TRAINING")


@pytest.mark.parametrize("name", OPTIONS)
def test_this_version_of_xla_knows_each_option_and_a_cpu_computes_the_same(name):
    x = np.random.RandomState(0).randn(64, 64).astype(np.float32)
    with_options = jax.jit(jax.numpy.matmul, compiler_options=getattr(devices, name))
    np.testing.assert_array_equal(with_options(x, x), jax.numpy.matmul(x, x))


@pytest.mark.parametrize("name", OPTIONS)
def test_sums_that_jaxlib_0_10_2_gets_wrong_or_crashes_on_by_default_are_right(name):
    def compiled(function):
        return jax.jit(function, compiler_options=getattr(devices, name))

    random = np.random.RandomState(0)
    rows, matrix = random.randn(32_769, 3).astype(np.float32), np.eye(3, dtype=np.float32)
    squares = compiled(jax.vmap(lambda row: ((matrix @ row) ** 2).sum()))(rows)
    np.testing.assert_allclose(squares, (rows**2).sum(1), rtol=1e-4)

    a, b = random.randn(2, 3, 1, 2, 2, 8, 8, 8).astype(np.float32)
    products = compiled(lambda a, b: (a * b).sum(3))(a, b)
    np.testing.assert_allclose(products, (a * b).sum(3), atol=1e-5)


@pytest.mark.parametrize(
    "flags", ["--xla_gpu_autotune_level=4", "--a=1  --xla_gpu_autotune_level=2"]
)
def test_a_flag_of_the_users_wins_and_the_other_options_stay(flags, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    imported = runpy.run_path(devices.__file__)
    for name in OPTIONS:
        assert "xla_gpu_autotune_level" in getattr(devices, name)
        assert "xla_gpu_autotune_level" not in imported[name]
        assert "xla_gpu_enable_triton_gemm" in imported[name]


def test_pmap_maps_as_jaxs_does_and_compiles_with_the_options(monkeypatch):
    def share(row):
        return row / jax.lax.psum(row, devices.AXIS) + jax.lax.axis_index(devices.AXIS)

    group = jax.local_devices()
    rows = np.random.RandomState(0).rand(len(group), 3).astype(np.float32)
    found = devices.pmap(share, group)(devices.one_each(rows, group))
    np.testing.assert_allclose(found, jax.pmap(share, devices.AXIS)(rows), rtol=1e-6)

    monkeypatch.setitem(devices.COMPILE_TRAINING, "xla_unheard_of", True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_unheard_of"):
        devices.pmap(share, group)(devices.one_each(rows, group))
