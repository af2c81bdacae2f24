# Log lines, as raw bytes, so that no stray encoding can stop a run. A log changes as it goes, so
# its latest lines are held out: a quarter, so that they span some of that change. Add --ignore
# for the timestamps.
records: line
bytes: true
seq-length: 96
val-from: end
val-frac: 0.25
