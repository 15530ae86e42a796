"""The Textual app. Screens lay out and bind keys; gputui.report says what they show."""
