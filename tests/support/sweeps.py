"""Replay the tuner on the sweeps of the Step Law authors (arXiv 2503.04715), or on any function."""

import csv
from collections import defaultdict

import numpy as np
from scipy.interpolate import LinearNDInterpolator

from steps.studies.tuning.settings import Setting, Trial
from steps.studies.tuning.tuner import propose

RATE_AND_BATCH = [Setting("learning_rate"), Setting("batch_size", low=1, is_whole=True)]
STARTS = [(3e-4, 256), (1e-3, 64), (4e-3, 512)]


class Sweep:
    """It interpolates in the logs of both settings. Outside, the nearest run's loss rises by 1% for each doubling."""

    def __init__(self, rows):
        self._points, self._losses = np.log2(np.array(rows)[:, :2]), np.array(rows)[:, 2]
        self._inside = LinearNDInterpolator(self._points, self._losses)
        self.best = self._losses.min()

    def __call__(self, *values):
        if np.isnan(loss := float(self._inside(*np.log2(values)))):
            distances = np.linalg.norm(self._points - np.log2(values), axis=1)
            loss = float(self._losses[distances.argmin()] * (1 + 0.01 * distances.min()))
        return loss


def read_sweeps(file):
    rows = defaultdict(list)
    with open(file) as lines:
        for row in csv.DictReader(lines):
            rows[row["parameters"], row["tokens"]].append(
                [float(row[name]) for name in ("learning_rate", "batch_size", "loss")]
            )
    return [Sweep(each) for each in rows.values()]


def replay(loss_of, settings, start, most=200):
    """Return the trials of each round."""
    rounds, wanted = [], [start]
    while wanted:
        rounds.append([Trial(values, loss_of(*values)) for values in wanted])
        trials = [trial for each in rounds for trial in each]
        assert len(trials) < most, "it does not stop"
        wanted = propose(settings, trials)
    return rounds
