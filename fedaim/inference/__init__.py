"""Uses a trained model."""
