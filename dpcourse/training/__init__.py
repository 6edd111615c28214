"""What a training loop needs beside the model: accumulation, clipping and a loader."""
