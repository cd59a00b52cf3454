"""Every use of Flower's runtime internals. They tie fedaim to one minor version of flwr."""
