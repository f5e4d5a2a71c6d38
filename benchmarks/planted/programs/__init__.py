"""The programs that get plants. Each answers a line of JSON, with `plant` and `tokens`, with the seconds that it took."""
