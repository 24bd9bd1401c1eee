"""The C++ kernels in kernels/, their Python wrappers, and the CPU backend for inference."""
