"""Packaging. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
PACKAGE = (ROOT / "atrpp_jax/__init__.py").read_text("utf-8")

setup(
    name="atrpp-jax",
    version=re.findall(r'__version__ = "(.+)"', PACKAGE)[0],
    description="Causal signatures of sequence architectures on reasoning tasks, in JAX",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11.4",
    packages=find_packages(include=["atrpp_jax*", "experiments*", "launch*"]),
    entry_points={"console_scripts": ["atrpp = atrpp_jax.__main__:main"]},
    package_data={
        "atrpp_jax": [
            "py.typed",
            "*.pyi",
            "analysis/templates/*",
            "leaderboard/entries/*",
        ],
        "experiments": ["notebooks/**/*"],
    },
    # The lower bounds admit the versions in tests/colab, so that Colab needs no upgrade.
    install_requires=[
        "absl-py>=1.4",
        "beautifulsoup4>=4.13.5",  # It decodes users' text files.
        "cloudpickle>=2.2",  # It sends a generator to another process, to be checked there.
        "einops>=0.8",
        "etils[epath]>=1.13",
        "flax>=0.11.2",
        "gcsfs>=2025.3",
        "importlib_resources",  # TFDS needs it for a builder inside a package, and omits it.
        "jax>=0.7.2,!=0.12.2",  # Under 0.12.2, Flax 0.12.12 cannot import NNX.
        "jaxtyping>=0.3",
        "jinja2>=3.1",
        "lazy-loader>=0.4",
        "matplotlib>=3.9",
        "ml-collections>=1.1",
        "networkx>=3.2",
        "numpy>=2.0",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.11.31",
        "pandas>=2.2",
        "psutil>=5.9.5",
        "pydantic>=2.9",
        "scipy>=1.14",
        "submitit>=1.5,<2",
        "tensorboardX>=2.6",
        "tensorstore",
        "tensorflow-datasets>=4.9.9",
        "tqdm>=4.66",
        "xarray>=2024.9",
    ],
    extras_require={
        "cuda": ["jax[cuda12]"],
        "cuda13": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        "docs": ["furo", "myst-parser>=4", "sphinx>=8"],
        "equinox": ["equinox>=0.13"],
        "wandb": ["wandb>=0.19.10"],
        "torch": ["torch>=2.8", "transformers>=5"],
        # jax-linear-attention is a peer too, and is left out because it pins one version of JAX.
        "peers": [
            "torch>=2.13",  # With an older Triton, fla refuses the gated delta rule on an H100.
            "transformer-lens>=4.5",
            "mambapy>=1.2",
            "transformers>=5.23",
            "flash-linear-attention>=0.6.2",
        ],
        # tests/references reaches into these, so their versions are exact.
        "references": [
            "torch==2.13.0",
            "transformers==5.23.0",
            "flash-linear-attention==0.6.2",
            "rwkv==0.8.32",
        ],
        "dev": [
            "chex",
            "equinox>=0.13",
            "gcp-storage-emulator",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "mypy",
            "nbclient",
            "playwright",
            "pandas-stubs",
            "pytest",
            "pytest-xdist",
            "ruff",
            "sympy",
            "tensorboard",
            "types-psutil",
            "zstandard",  # JAX then compresses its cache of programs with it, and not with zlib.
            "types-tqdm",
            "uv",
            "wandb>=0.19.10",
        ],
    },
    classifiers=[
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Programming Language :: Python :: 3.13",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
    ],
)
