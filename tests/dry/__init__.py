"""The dry device: a CUDA device that keeps the books and runs no kernel (docs/contributing.md)."""
