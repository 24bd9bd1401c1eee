"""Hydra groups, installed as nmt.configs."""
