defaults: [_transformer, _self_]

encoder_layers: 6
decoder_layers: 6
width: 1024
feed_forward: 4096
heads: 16
dropout: 0.3
