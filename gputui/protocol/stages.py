"""What a workload can say that it is busy with. The screens show the names as they are."""

from gputui.protocol.names import Name


class StageName(Name):
    IMPORTING = "importing"
    CONNECTING = "connecting"
    ASKING_THE_HUB = "asking the hub"
    DOWNLOADING = "downloading"
    LOADING = "loading"
    CHECKING = "checking"
    MEASURING = "measuring"
    COMPILING = "compiling"
    WARMING_UP = "warming up"
    CAPTURING = "capturing"
    TRAINING = "training"
    RUNNING = "running"
