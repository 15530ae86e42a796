"""Why a run died or cannot be trusted: crashes, NaNs, stalls and unseen training, with advice for each."""
