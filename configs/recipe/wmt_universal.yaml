# @package _global_
# The rate, warm-up and dropouts of Dehghani et al. (2019) for WMT14 English-German. This recipe has not been run.
defaults:
  - override /model: universal_base
  - override /optim: adam

data:
  vocab_size: 32000
  batch_tokens: 16384
model:
  attention_dropout: 0.1
  activation_dropout: 0.1
optim:
  lr: 0.0007
  warmup_steps: 8000
  schedule: inverse_sqrt
train:
  max_steps: 300000
  average_decay: 0.9998
