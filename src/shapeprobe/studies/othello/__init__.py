"""Othello-GPT: an engine, a small GPT, and the study that rediscovers its mine/theirs board."""
