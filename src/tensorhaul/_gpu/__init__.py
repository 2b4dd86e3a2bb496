"""CUDA: the driver, pinned memory and GPUDirect Storage."""
