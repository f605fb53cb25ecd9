"""Just-in-time building of CUDA C++ kernels: the compiler, the disk cache and the driver."""
