"""What grouped products share: routing before the product, mixing after it, and their floor."""
