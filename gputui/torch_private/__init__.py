"""Every private name of torch's that gputui uses, in one file for each feature that needs it.

Any release of torch may drop one. A feature imports only its own file and `core`, so it then fails alone.
A name that a wrapper uses on the script's own path is looked up on import, where a failure harms nobody.
"""
