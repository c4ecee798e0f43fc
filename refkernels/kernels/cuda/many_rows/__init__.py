"""wgmma on weights as stored, for Hopper."""
