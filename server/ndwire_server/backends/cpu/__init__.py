"""The backend that runs kernels with NumPy and SciPy."""
