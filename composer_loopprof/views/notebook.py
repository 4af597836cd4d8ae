"""A page as a notebook cell's output."""

from html import escape


def in_a_frame(page: str) -> str:
    """The frame keeps the page's styles and scripts apart from the notebook's."""
    return (
        f'<iframe srcdoc="{escape(page)}" title="loopprof" sandbox="allow-scripts allow-downloads" '
        'style="width: 100%; height: 720px; border: 0; resize: vertical"></iframe>'
    )
