"""The Flower ServerApp: round loop, aggregation and checkpoints. Internal."""
