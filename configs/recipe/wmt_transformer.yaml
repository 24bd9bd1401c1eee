# @package _global_
# The settings of Vaswani et al. (2017) for WMT14 English-German. This recipe has not been run.
defaults:
  - override /model: transformer_base
  - override /optim: adam

data:
  vocab_size: 32000
  batch_tokens: 25000
optim:
  lr: 0.0007
  warmup_steps: 4000
  schedule: inverse_sqrt
train:
  max_steps: 100000
  average_decay: 0.9998
