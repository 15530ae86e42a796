"""Devices that are not at hand: several cards, Apple's, AMD's, and those that share the host's RAM."""

from types import SimpleNamespace

import pytest
import torch

from gputui.probe.core.steps import device_queue
from gputui.protocol import resources
from gputui.protocol.series import Phase
from gputui.worker import captured_step
from gputui.workloads import causal_lm
from support.fakes import FakeTime


def test_a_process_reports_each_card_that_it_takes_and_the_fullest_ones_memory(monkeypatch):
    peaks_gb = [0, 2.0, 0]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", None, raising=False)
    monkeypatch.setattr(torch._C, "_CudaEventBase", SimpleNamespace(record=None), raising=False)
    monkeypatch.setattr(device_queue, "memory_readings", lambda card: {"peak_mem_gb": peaks_gb[card.index]})
    monkeypatch.setattr(device_queue, "card_uuid", lambda card: f"GPU-{card.index}")
    queue = device_queue.CudaQueue(torch.device("cuda", 1))
    assert (queue.new_cards(), queue.memory()) == (None, {"peak_mem_gb": 2})
    peaks_gb[2] = 5.0
    assert (queue.new_cards(), queue.memory(), queue.new_cards()) == (["GPU-2"], {"peak_mem_gb": 5}, None)


def test_on_mps_times_come_from_the_host_and_include_a_wait(monkeypatch):
    clock = FakeTime()

    def event(enable_timing):
        assert not enable_timing
        return SimpleNamespace(record=lambda: None, query=lambda: False, synchronize=lambda: clock.sleep(0.5))

    monkeypatch.setattr(device_queue, "time", clock)
    monkeypatch.setattr(torch.mps, "Event", event)
    queue = device_queue.MpsQueue(torch.device("mps"))
    start = queue.record_event()
    clock.sleep(0.25)
    end = queue.record_event()
    assert start.elapsed_time(end) == 250
    end.synchronize()
    assert start.elapsed_time(end) == 750


@pytest.mark.parametrize("error", [TypeError, RuntimeError])
def test_a_graph_is_captured_with_no_split_where_external_events_are_missing(monkeypatch, error):
    def refuse(**options):
        raise error

    monkeypatch.setattr(torch.cuda, "Event", refuse)
    graph = SimpleNamespace(marks=[])
    captured_step._Copy._mark(graph, Phase.FORWARD)
    assert graph.marks == []


@pytest.mark.parametrize(("integrated", "room"), [(0, 3), (1, 90)])
def test_a_card_that_shares_the_hosts_ram_can_have_the_page_cache(monkeypatch, integrated, room):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3, 100))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=integrated)
    )
    monkeypatch.setattr(resources, "spare_ram_bytes", lambda: 90)
    assert causal_lm._free_bytes(torch.device("cuda")) == room
