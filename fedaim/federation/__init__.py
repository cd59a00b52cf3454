"""What the server and the sites have in common: messages, shared parts and their encoding."""
