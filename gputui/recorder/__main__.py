from gputui.recorder.recorder import main

main()
