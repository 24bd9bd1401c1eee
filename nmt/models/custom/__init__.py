"""Users' own models: their config, how their class is found, and `check_model`."""
