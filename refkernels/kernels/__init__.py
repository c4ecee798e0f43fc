"""Each kernel is a `.py` that states and proves its layouts, and a `.cu` with the algorithm."""
