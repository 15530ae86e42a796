"""Names the note in a noisy clip of sound, from its spectrum. The clips are made up."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

RATE = 16_000
NOTES = 12


class Clips(Dataset):
    def __len__(self):
        return 9600

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        note = index % NOTES
        # The singer is a little out of tune, so some clips are nearer to the next note.
        semitones = note + 0.4 * torch.randn((), generator=generator)
        seconds = torch.arange(RATE // 2) / RATE
        clip = torch.sin(2 * torch.pi * 880 * 2 ** (semitones / 12) * seconds)
        clip += torch.randn(len(clip), generator=generator)
        spectrogram = torch.stft(clip, 512, window=torch.hann_window(512), return_complex=True).abs()
        spectrum = spectrogram.mean(dim=1).log()
        return spectrum - spectrum.mean(), note


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    loader = DataLoader(Clips(), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(257, 128), nn.ReLU(), nn.Linear(128, NOTES)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    for epoch in range(1, 3):
        for spectra, notes in loader:
            loss = nn.functional.cross_entropy(model(spectra.to(device)), notes.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}/2  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
