"""Properties of layouts, proved without listing their offsets."""
