"""Reads a request: which items it has, with which options, and their bytes.

Read `requests.py` first, which makes a `MediaRequest` of each item. `fields.py` finds the items and the
options in SGLang's request, and `options.py` says what each option means. `loading.py` then gets the bytes,
with `data_urls.py` and `digests.py`. The other files each recognise one special case.
"""
