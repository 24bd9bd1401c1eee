defaults: [_transformer, _self_]

encoder_layers: 6
decoder_layers: 2
width: 192
feed_forward: 512
heads: 4
dropout: 0.0
positions: distance
