"""Compares clusters on one trace, in words for a reader who decides what to buy.

`options` has the figures, and says how the comparison is kept fair. `conclusion` and `tables` put
them into words, and `page` lays those out.
"""
