"""The CPU: its compiled kernels, its threads, and NumPy for the other products."""
