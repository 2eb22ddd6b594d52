"""Train an image classifier from a few labels and many unlabeled images."""
