"""What a run shows while it trains: the console, TensorBoard and early warnings."""
