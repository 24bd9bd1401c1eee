# @package _global_
defaults:
  - override /model: transformer_gec

data:
  vocab_size: 4000
  batch_tokens: 1024
train:
  label_smoothing: 0.0
  edit_weight: 2.0
  valid_metric: gleu
