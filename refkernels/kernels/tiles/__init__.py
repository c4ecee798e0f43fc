"""Tiles over named axes: a CUDA header, and the layouts that are generated for it.

    signature            checks what a `TileKernel` is told
    tensors              sees its operands as matrices over the axes
    leaves, tiling       say which thread holds which value of a tile
    accesses             turns that into aligned loads and stores
    streams, stages      lay tiles out in shared memory
    header, program      write all of it as C++ around the user's kernel
    proofs               words the result, or the compiler's refusal

axes.cuh lists the header's own files.
"""
