"""The one seam between the package and its device. Nothing outside asks which device that is.

`device.py` has streams, events, lifetimes and memory, and `choice.py` decides what ranks run on.
`simulation/` stands in for CUDA and NCCL, so that CPU ranks can take a GPU's path.
"""
