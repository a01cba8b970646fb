"""Finding the model and the images that `maskconv optimize` is given."""
