"""The PyTorch backend, with Triton kernels on NVIDIA GPUs. Only `forms` can be imported without torch."""
