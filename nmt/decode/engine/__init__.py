"""Continuous batching: one queue of requests, and on each device, pools of slots that take from it."""
