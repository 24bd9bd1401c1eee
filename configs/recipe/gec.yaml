# @package _global_
defaults:
  - override /model: transformer_gec

data:
  vocab_size: 4000
  batch_tokens: 1024
model:
  copy: true
  source_word_dropout: 0.0
  target_word_dropout: 0.0
train:
  label_smoothing: 0.0
  edit_weight: 2.0
  valid_metric: gleu
