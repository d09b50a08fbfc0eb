"""How fewmax stores things. Nothing here imports torch, and nothing is unpickled.

`files` has the locks and atomic writes, `archive` the versioned formats, and `policy` the rules
for `resume` and `overwrite`.
"""
