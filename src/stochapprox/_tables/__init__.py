"""The one reader of users' tables, for `pk` and for `MixedEffects`.

`cells` finds columns and reads their cells, `labels` compares names of subjects and of levels,
`table` groups the rows by subject, and `roles` knows what the columns of a study mean.
"""
