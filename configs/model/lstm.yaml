defaults: [_lstm, _self_]

encoder_layers: 2
decoder_layers: 2
width: 512
embedding_width: 300
dropout: 0.2
