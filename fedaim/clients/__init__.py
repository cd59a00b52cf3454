"""What runs at a site: its model, local training and the outgoing filter. Internal."""
