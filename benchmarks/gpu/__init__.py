"""What `make gpu` runs. It needs nothing but PyTorch, Triton, Numba, SciPy and tqdm."""
