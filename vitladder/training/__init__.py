"""What train.py calls around its loop: flags, set-up, optimizers, metrics and fine-tuning."""
