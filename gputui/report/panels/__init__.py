"""The panels of the live screen: a title, a chart and a caption each."""
