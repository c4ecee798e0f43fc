"""From a call to a launch: argument checks, the table of warm calls, and autotune."""
