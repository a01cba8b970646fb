"""Studies of what pruning removes and what it costs in accuracy. docs/results.md has their figures."""
