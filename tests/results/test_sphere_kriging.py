"""Predictions at new points on the sphere, against dense kriging with chords."""

import numpy as np
import runs

import concept_bayes as cb


def test_prediction_across_the_antimeridian_matches_dense_kriging():
    lon, lat, y = np.array([178.0, -177, 10, -179.5]), np.array([1.0, -2, 50, 0]), np.array([2.0, 1, -1])
    h = cb.Field("h", cb.Points(lon=lon[:3], lat=lat[:3], sphere=True))
    model = cb.matern(h, 900, 0.5, 0, sd=1) & cb.observe(h, y, sd=0.1)
    row = runs.sample(model, num_samples=1000, num_chains=2).table(h.at(lon=lon[3:], lat=lat[3:])).iloc[0]
    lon, lat = np.radians([lon, lat])
    positions = 6371 * np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    kernel = np.exp(-np.linalg.norm(positions[:, None] - positions, axis=2) / 900)
    weights = np.linalg.solve(kernel[:3, :3] + 0.01 * np.eye(3), kernel[3, :3])
    sd = np.sqrt(1 - weights @ kernel[3, :3])
    assert abs(row["mean"] - weights @ y) < 0.1 * sd and abs(row["sd"] / sd - 1) < 0.07
