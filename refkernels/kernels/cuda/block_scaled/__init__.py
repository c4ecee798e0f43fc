"""NVFP4 by NVFP4 on the block-scaled mma of sm_120, with nothing decoded."""
