"""Unit tests use no network, and start no recorder."""

import socket

import pytest

from gputui.probe.core.steps import clock, tracker
from support.fakes import FAKE_GPU, FakeDevice, FakeSender, FakeTime


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("a unit test tried to use the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture
def sender():
    return FakeSender()


@pytest.fixture
def host_time(monkeypatch):
    fake = FakeTime()
    monkeypatch.setattr(clock, "time", fake)
    monkeypatch.setattr(tracker, "time", fake)
    return fake


@pytest.fixture
def gpu(monkeypatch):
    """The device behind any clock that is made for FAKE_GPU."""
    fake = FakeDevice()
    monkeypatch.setattr(clock, "queue_of", lambda device: fake if device is FAKE_GPU else None)
    return fake
