defaults: [_transformer, _self_]

encoder_layers: 6
decoder_layers: 2
width: 256
feed_forward: 1024
heads: 4
dropout: 0.1
