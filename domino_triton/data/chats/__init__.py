"""Renders a chat with its template, and finds the replies in the text."""
