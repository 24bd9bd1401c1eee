defaults: [_transformer, _self_]

encoder_layers: 3
decoder_layers: 3
width: 256
feed_forward: 1024
heads: 4
dropout: 0.1
