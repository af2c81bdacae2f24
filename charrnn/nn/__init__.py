"""Neural network layers, each with its forward and backward pass.

`d_x` is the gradient of the loss with respect to `x`. Shapes use these letters:

    T  time steps         B  batch rows       N  T * B tokens, time-major
    V  vocabulary size    E  embedding size   H  hidden size
    L  recurrent layers   G  gates per cell   S  state vectors per cell (h, and c in an LSTM)
"""
