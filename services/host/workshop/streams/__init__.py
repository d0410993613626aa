"""The host's end of users' streams to their jobs. `messages/streams.py` defines the words."""
