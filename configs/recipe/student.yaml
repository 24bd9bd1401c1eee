# @package _global_
# Needs teacher=MODEL. A teacher of width 512 or more gets model=student_base.
defaults:
  - override /model: student_tiny

train:
  average_decay: 0.999
