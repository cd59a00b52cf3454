"""What a federation's file may say, and how it is read."""
