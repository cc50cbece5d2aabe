"""Coordinates in which the posterior of θ and the fields is close to a standard normal, from gradients alone."""
