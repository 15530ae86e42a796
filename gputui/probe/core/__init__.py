"""Steps, losses and the account: all that a PASS rests on. It announces events, and knows no observer."""
