# @package _global_
defaults:
  - override /optim: adam

init: google-t5/t5-small
data:
  batch_tokens: 1024
model:
  dropout: 0.0
  attention_dropout: 0.0
  activation_dropout: 0.0
optim:
  lr: 0.001
train:
  label_smoothing: 0.0
  valid_metric: gleu
