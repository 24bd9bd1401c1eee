defaults: [_transformer, _self_]

encoder_layers: 4
decoder_layers: 4
width: 128
feed_forward: 256
heads: 4
dropout: 0.1
