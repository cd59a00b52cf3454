"""From images to cached feature vectors, through a frozen backbone."""
