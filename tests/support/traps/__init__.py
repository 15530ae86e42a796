"""Small trainings made from a seed, out of what real scripts do that a speed-up could get wrong.

    scene.py      the plain model and loop, which traps change
    in_models.py  traps in a model's code, and changes to a model in mid-run
    in_loops.py   traps in the loop and in the batches
    seeds.py      mixing traps, training with and without speed-ups, and comparing the two

To try some by hand, in the folder tests: python -m support.traps --help
"""
