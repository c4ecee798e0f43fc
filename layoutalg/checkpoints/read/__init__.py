"""Reading a checkpoint. A lookup gives the true values of a weight, or raises."""
