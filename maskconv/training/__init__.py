"""The arms of an experiment, and the loop that trains them."""
