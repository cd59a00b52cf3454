"""Federated image captioning and visual question answering."""
