# A long run on about a megabyte of text, where strong weight decay does most against overfitting.
layers: 2
hidden: 320
embedding: 64
batch-size: 64
seq-length: 80
learning-rate: 0.024
weight-decay: 0.22
dropout: 0.16
weight-drop: 0.05
epochs: 16
