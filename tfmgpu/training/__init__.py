"""The trainer: run folders, checkpoints, the training loop, and using a trained run."""
