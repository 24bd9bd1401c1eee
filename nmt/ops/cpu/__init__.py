"""The backend that decodes with the C++ kernels."""
