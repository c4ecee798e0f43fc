"""Finding the layout that somebody's code follows, and checking code against a layout."""
