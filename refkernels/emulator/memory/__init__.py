"""Global, shared and local memory. Data moves as arrays with one opaque item for each thread."""
