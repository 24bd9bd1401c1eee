"""Reading XML safely, and translation memories."""
