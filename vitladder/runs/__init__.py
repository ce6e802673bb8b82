"""Run directories: configs, checkpoints, the source hash and format migrations."""
