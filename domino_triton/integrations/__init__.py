"""transformers' Trainer and TRL's, on our models."""
