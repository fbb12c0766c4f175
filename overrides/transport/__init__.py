"""Requests to Sume: how they are built, sent, retried and read."""
