"""DDP and the ZeRO stages: one mechanism with four settings. Start reading at `ddp.py`."""
