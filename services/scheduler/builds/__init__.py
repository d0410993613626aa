"""Has environments built on hosts while their jobs wait in the queue, so that no GPU waits."""
