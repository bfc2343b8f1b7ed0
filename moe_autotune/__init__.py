"""Tunes an inference server's fused MoE kernels while it starts.

The public surface is the command line, the settings and the cache file. Every module in this
package is internal. This one imports nothing, because a disabled plugin must cost nothing.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
