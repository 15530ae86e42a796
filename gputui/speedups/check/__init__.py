"""What every speed-up for a model is checked with.

`footprint` follows one real call, to learn which code it runs. `state_watch` finds all that this code can
read. With those, `rehearsal` runs extra passes that leave no trace, `comparison` measures how far
their results lie apart, and `tolerance` judges that.
"""
