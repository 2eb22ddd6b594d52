"""From a pool of images to each step's views: the plan, and the feeds that carry it out."""
