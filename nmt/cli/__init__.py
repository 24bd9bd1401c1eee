"""The commands. The only code that imports Hydra."""
