defaults: [_universal, _self_]

encoder_steps: 6
decoder_steps: 6
width: 1024
feed_forward: 4096
heads: 16
dropout: 0.3
