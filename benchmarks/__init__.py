"""The benchmarks. Run one as a module, from the root of the repository:

    python -m benchmarks.library.cpu_step --help

Each file's docstring gives its arguments, and the manual gives its results.
"""
