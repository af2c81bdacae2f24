# A long run on a few megabytes of text, as bytes, which is how published losses count them.
bytes: true
layers: 2
hidden: 384
embedding: 64
batch-size: 64
seq-length: 96
learning-rate: 0.016
weight-decay: 0.15
dropout: 0.12
weight-drop: 0.03
epochs: 13
