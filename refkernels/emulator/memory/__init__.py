"""Global, shared and local memory. Data moves as arrays with one opaque item for each thread."""

SECTOR = 32
"""Global memory is read in units of this many bytes."""
