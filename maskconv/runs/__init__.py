"""A run's identity, folder, checkpoint and result."""
