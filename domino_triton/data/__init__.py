"""From users' files to packed, shuffled sequences of tokens.

Data passes through four steps, in this order:

    readers/    Names to files, and files to records.
    chats/      For a record that is a chat: its rendered text, and where the replies lie in it.
    tokens/     Records to documents of tokens, which are cached and read back as a `Corpus`.
    packing.py  Documents to samples of one length, in a seeded order.

Preference pairs take the same way. preferences.py reads one from a record, its two sides become two
documents, and pairs.py stands in for packing.py.

They share fields.py (a record's fields), tokenizer.py (the tokenizer's files), stop_tokens.py (how
a trained model comes to stop) and limits.py (bounds on a user's template or spreadsheet).

A token is "trained" if it carries a loss, and "context" if it does not.
"""
