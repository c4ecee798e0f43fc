"""The kernels. Each folder holds one routine: its choices, its layouts and its source."""
