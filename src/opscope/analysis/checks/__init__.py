"""One file for each kind of bug that makes no NaN. `analysis/findings.py` runs them."""
