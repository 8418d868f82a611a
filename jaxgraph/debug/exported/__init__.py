"""Checks an exported model against its original."""
