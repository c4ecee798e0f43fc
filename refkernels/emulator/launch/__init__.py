"""Compiling, decoding and running a kernel."""
