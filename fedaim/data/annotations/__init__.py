"""Turns annotation files of every format into samples. Internal."""
