"""From a description of the operands and of the hardware to a plan. Nothing here needs a GPU."""
