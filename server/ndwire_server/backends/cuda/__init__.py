"""The backend that runs kernels on one GPU with CuPy."""
