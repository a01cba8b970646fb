"""What the routines of batch normalisation leave for their caller, which does not import Numba until it needs them."""

SHIFT, GAIN, SLOPE, OFFSET, INVERSE_DEVIATION, SUM, PRODUCT_SUM = range(ROWS := 7)
"""Rows with a number for each channel. After the forward pass, the first is the mean and the last the variance."""

NEXT_SHARE, FINISHED_SHARES, WAS_FAR = range(3)
"""The counters. The last is set if a shift was far from its channel's mean."""
