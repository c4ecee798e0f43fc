"""What holds of a layout, and whether somebody's code agrees with one."""
