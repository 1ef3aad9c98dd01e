"""Tests run small arrays a few times each, so compiling fast matters more than running fast."""


def for_jaxlib(version):
    """XLA aborts on a flag that it lacks. The older emitters compile three times as fast."""
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    has_older_emitters = version.startswith(("0.7.", "0.10."))
    return flags + " --xla_cpu_use_fusion_emitters=false" * has_older_emitters
