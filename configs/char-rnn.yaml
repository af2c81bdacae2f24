# The sizes and optimiser of Karpathy's char-rnn, under charrnn's own schedule.
cell: lstm
layers: 2
hidden: 128
batch-size: 50
seq-length: 50
optimizer: rmsprop
learning-rate: 2e-3
weight-decay: 0
dropout: 0
epochs: 12
