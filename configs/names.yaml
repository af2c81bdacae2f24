# A list with one item on each line, of which a tenth is held out.
records: line
val-frac: 0.1
