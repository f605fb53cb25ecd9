"""Lets vLLM's CUDA wheel run on a CPU, without its compiled parts."""


def name():
    return "cpu_platform.platform.Platform"
