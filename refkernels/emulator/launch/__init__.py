"""From CUDA source or PTX to a finished launch."""
