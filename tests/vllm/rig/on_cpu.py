"""A vLLM platform plugin: the CUDA wheel's own GPU model runner runs on a CPU, in Triton's interpreter."""


def platform():
    return "cpu_platform.Platform"
