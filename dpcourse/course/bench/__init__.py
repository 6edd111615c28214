"""dpcourse beside PyTorch's own wrappers: step time, memory, bytes and bandwidth."""
