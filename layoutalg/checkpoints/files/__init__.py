"""The files of a checkpoint: where they are, their formats, and replacing them safely."""
