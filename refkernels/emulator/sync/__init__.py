"""Barriers, fences and atomics: which threads wait, and which accesses are ordered."""
