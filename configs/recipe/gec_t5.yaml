# @package _global_
defaults:
  - override /optim: adam

init: google-t5/t5-small
data:
  batch_tokens: 1024
model:
  dropout: 0.0
optim:
  scale_parameter: true
  lr: 0.003
train:
  label_smoothing: 0.0
  valid_metric: gleu
  valid_every: 5000
  valid_init: false
