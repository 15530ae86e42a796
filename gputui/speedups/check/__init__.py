"""What every speed-up for a model is checked with.

`footprint` follows one real call, to learn which code it runs. `reach` finds all that this code can read, and
`state_watch` notices when any of it changes. With those, `rehearsal` runs extra passes that leave no trace,
`comparison` measures how far their results lie apart, and `tolerance` judges that.
"""
