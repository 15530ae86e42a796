"""Reading logs and metrics files: text and tables in, steps and endings out."""
