defaults: [_transformer, _self_]

encoder_layers: 6
decoder_layers: 6
width: 512
feed_forward: 2048
heads: 8
dropout: 0.1
