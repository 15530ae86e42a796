"""The folder that goes on a watched command's PYTHONPATH. Anything else in it would shadow the user's."""
