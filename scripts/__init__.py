"""Tools for working on maskconv. Run those in the folders from the root, as `python -m scripts.speed.step`."""
