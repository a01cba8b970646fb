"""The configuration: its keys, and reading them from Hydra."""
