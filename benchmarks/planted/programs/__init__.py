"""The programs that get plants. Each takes a request as a line of JSON, and answers with the seconds that it took."""
