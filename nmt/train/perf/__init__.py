"""Faster training steps: Triton kernels, torch.compile, CUDA graphs, and the checks that guard them."""
