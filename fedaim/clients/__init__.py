"""A site's side of a federation: all that talks to the server."""
