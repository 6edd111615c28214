"""DDP and the three ZeRO stages: one mechanism, with four settings.

Read `stages.py`, then `engine.py`, and follow its calls. `interop/` makes stock PyTorch and odd
models work on sharded state, and `checks/` refuses what cannot work. Neither is needed for ZeRO.
"""
