# @package _global_
defaults:
  - override /model: transformer_gec
  - override /optim: adam

data:
  vocab_size: 1000
  batch_tokens: 1024
model:
  copy: true
  source_word_dropout: 0.05
  target_word_dropout: 0.05
train:
  label_smoothing: 0.0
  edit_weight: 1.2
  valid_metric: gleu
