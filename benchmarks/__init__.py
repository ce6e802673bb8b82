"""What bench.py calls: our cases, the baselines, and the timing. Not in the wheel."""
