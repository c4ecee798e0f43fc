"""Finding the layout that a table of offsets, or a packer, follows."""
