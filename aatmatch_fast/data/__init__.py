"""Data sources, each read into one `Dataset`."""
