defaults: [_universal, _self_]

encoder_steps: 3
decoder_steps: 3
width: 256
feed_forward: 1024
heads: 4
dropout: 0.1
