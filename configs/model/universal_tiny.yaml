defaults: [_universal, _self_]

encoder_steps: 4
decoder_steps: 4
width: 128
feed_forward: 256
heads: 4
dropout: 0.1
