"""What makes stock PyTorch calls and odd models work on flat, sharded state."""
