"""From a command line to its jobs, through Hydra."""
