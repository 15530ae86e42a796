"""Whether a trial's streams gave the samples that the baseline's did. Their order may differ."""

import math
from collections import Counter
from collections.abc import Sequence

from gputui.protocol.trials import LoaderReport

_Loaders = Sequence[LoaderReport]


def difference(baselines: Sequence[_Loaders], trial: _Loaders) -> str | None:
    """Says what is lost or repeated, or gives None if nothing is."""
    for index, loader in enumerate(trial):
        ours = [loaders[index] for loaders in baselines if index < len(loaders)]
        for check in (_other_length, _more_repeats, _other_samples) if ours else ():
            if message := check(ours, loader):
                return message
    return None


def _whole_epochs(loaders: _Loaders, number: int) -> list[list[int]]:
    """This epoch, of each loader that was read to its end."""
    return [
        report.epochs[number] for report in loaders if number < len(report.epochs) and report.complete[number]
    ]


def _other_length(ours: _Loaders, loader: LoaderReport) -> str | None:
    for number, epoch in enumerate(loader.epochs):
        lengths = {len(samples) for samples in _whole_epochs(ours, number)}
        if len(lengths) != 1:
            continue
        (length,) = lengths
        if loader.complete[number] and len(epoch) != length:
            return f"an epoch has {len(epoch):,} samples, against {length:,}"
        if len(epoch) > length:
            return f"an epoch has over {length:,} samples, which is all that the baseline's has"
    return None


def _more_repeats(ours: _Loaders, loader: LoaderReport) -> str | None:
    """Over all epochs, since workers that each copy a generator also repeat the epoch before."""
    streams = [[sample for epoch in report.epochs for sample in epoch] for report in (loader, *ours)]
    count = min(len(streams[0]), max(map(len, streams[1:])))
    theirs, *usual = (count - len(set(stream[:count])) for stream in streams if len(stream) >= count)
    most = max(usual)
    # Samples that are drawn with replacement repeat by chance.
    by_chance = 5 * math.sqrt(2 * min(most, count - most)) + 0.002 * count + 2
    if theirs > most + by_chance:
        return f"{theirs:,} of {count:,} samples are repeats, against {most:,}"
    return None


def _other_samples(ours: _Loaders, loader: LoaderReport) -> str | None:
    """Only where the baseline's runs agree among themselves, which they do not under augmentation."""
    for number, epoch in enumerate(loader.epochs):
        if not loader.complete[number]:
            continue
        usual = [Counter(samples) for samples in _whole_epochs(ours, number)]
        if (
            len(usual) > 1
            and all(counts == usual[0] for counts in usual)
            and (lost := usual[0] - Counter(epoch))
        ):
            return f"epoch {number + 1:,} lacks {lost.total():,} of the baseline's {len(epoch):,} samples"
    return None
