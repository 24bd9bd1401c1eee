"""The primitives where the time goes. Each has a PyTorch reference, and faster kernels in `cpu` and `cuda`."""
