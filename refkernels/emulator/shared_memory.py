from refkernels.emulator.memory.shared_memory import SharedMemory

__all__ = ["SharedMemory"]
