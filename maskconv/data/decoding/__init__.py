"""From a file to pixels: one image, and then all of a split."""
