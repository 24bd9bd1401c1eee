# Built for decoding: the encoder runs once for a whole sentence, and the decoder once for each token.
defaults: [_transformer, _self_]

encoder_layers: 4
decoder_layers: 1
width: 128
feed_forward: 256
heads: 4
dropout: 0.1
