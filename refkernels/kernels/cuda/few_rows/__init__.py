"""mma on weights as stored, for the products that memory bounds."""
