"""The trainer: one step, the loop around it, and the run folder."""
