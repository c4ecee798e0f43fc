import tracemalloc


def scratch_bytes(work):
    """The most memory that `work` holds at once, beyond its result."""
    tracemalloc.start()
    try:
        result = work()
        return tracemalloc.get_traced_memory()[1] - int(result.nbytes)
    finally:
        tracemalloc.stop()
