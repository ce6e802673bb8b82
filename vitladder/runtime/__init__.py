"""How a run executes: devices, processes, compilation, attention kernels and CUDA graphs."""
