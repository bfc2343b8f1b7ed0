"""Our own Triton kernels, and the layouts of weights that they read. They know no engine or cache.

A pair is one token with one of its experts.
"""
