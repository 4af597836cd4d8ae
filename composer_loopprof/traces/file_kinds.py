"""Telling the user what a file is, when it was given as a trace and is no JSON."""

import re

# Enough for each signature below. That of a tar archive comes latest.
HEAD_BYTES = 512
_KINDS = (
    (rb"LOOPPROF", "it is one file of a run's record; give the run folder, which holds the folder loopprof"),
    (rb"PK\x03\x04.{26}[^/]*/data\.pkl", "it was written by torch.save"),
    (rb"PK(\x03\x04|\x05\x06)", "it is a zip archive; unpack it first"),
    (rb".{257}ustar", "it is a tar archive; unpack it first"),
    (rb"\x1f\x8b", "it was gzipped twice; unpack it first"),
    (rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "it is compressed, and not with gzip; unpack it first"),
    (rb"\x80[\x02-\x05]", "it is a Python pickle"),
    (rb"(\xef\xbb\xbf)?\s*<", "it is HTML or XML; if you downloaded a web page, download the raw file"),
    (rb"version https://git-lfs", "it is a Git LFS pointer; run `git lfs pull`"),
    (rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\Z", "it is empty"),
)


def what_it_is(head: bytes) -> str:
    """Names the kind of file that begins with these bytes, and what to do about it."""
    known = (words for signature, words in _KINDS if re.match(signature, head, re.DOTALL))
    return next(known, "it is not JSON, as torch.profiler's export_chrome_trace writes it")
