defaults: [_transformer, _self_]

encoder_layers: 3
decoder_layers: 1
width: 128
feed_forward: 384
heads: 4
dropout: 0.0
positions: distance
