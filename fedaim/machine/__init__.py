"""The machine that fedaim runs on: its device and its terminal."""
