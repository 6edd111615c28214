"""CUDA and NCCL, as far as a test needs them, for CPU ranks.

Work is done at once, and booked as if it had been queued on a device that is as far behind the
host as it could be. So a missing event is an error on every run, and not only on an unlucky one.
"""
