# @package _global_
# For Multi30k's lower-cased, tokenised text. Transformer-Tiny (Wu et al., 2021), with changes that shorten its training.
defaults:
  - override /model: transformer_tiny
  - override /optim: muon

data:
  vocab_size: 6000
  batch_tokens: 4096
  copy_augmentation: 0.0  # this text has no protected spans, and no capital X
model:
  dropout: 0.3
  positions: rotary
  gated: true
  activation: swish
optim:
  lr: 0.008
  warmup_steps: 150
  weight_decay: 0.08
train:
  max_epochs: 36
  average_decay: 0.999
  valid_every: 500
  valid_metric: loss
  valid_tokenize: none
