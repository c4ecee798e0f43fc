"""Writing a checkpoint. Readers get the right values or an error, and nothing is lost unasked."""
