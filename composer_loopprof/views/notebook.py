"""A page as a notebook cell's output."""

from html import escape


def in_a_frame(page: str, text: str) -> str:
    """The frame keeps the page's styles and scripts apart from the notebook's.

    A notebook that is not trusted removes frames and styles, and so shows the text.
    """
    return (
        '<style>iframe[title="loopprof"] + pre { display: none }</style>'
        f'<iframe srcdoc="{escape(page)}" title="loopprof" sandbox="allow-scripts allow-downloads" '
        'style="width: 100%; height: 720px; border: 0; resize: vertical"></iframe>'
        f"<pre>{escape(text)}</pre>"
    )
