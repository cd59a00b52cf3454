"""A federation across machines: kits, checks, the server and a site."""
