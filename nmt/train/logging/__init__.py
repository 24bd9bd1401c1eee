"""What a run reports: metrics, MFU, TensorBoard events, plots and profiler traces."""
