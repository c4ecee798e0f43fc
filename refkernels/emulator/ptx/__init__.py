"""The PTX language: its text, types and operands, and the threads that hold its registers."""
