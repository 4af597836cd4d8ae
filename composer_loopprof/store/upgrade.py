"""Brings what earlier releases recorded up to date as it loads, so that no reader asks for a record's age."""

import re
from pathlib import Path

from msgspec.structs import replace

from ..masking import masked_line, masked_name, masked_text
from .live import heartbeat_path
from .schema import Chunk, Event, Header, Source


def upgraded_header(header: Header) -> Header:
    # Composer's collectives are all between its events, which its first headers did not say.
    return replace(header, collectives_in_other=True) if header.host == "composer" else header


def upgraded_chunk(chunk: Chunk, header: Header) -> Chunk:
    """Upgrades an attempt's joined chunks. It masks the user's text, which was once recorded unmasked."""
    # Without events, nothing can show that a record breaks off, so it counts as whole.
    events = chunk.events if header.has_events else [*chunk.events, Event("finished", 0.0)]
    return replace(
        chunk,
        sources=list(map(_upgraded_source, chunk.sources)),
        warnings=list(map(masked_text, chunk.warnings)),
        labels=[replace(label, name=masked_name(label.name)) for label in chunk.labels],
        events=list(map(_masked_event, events)),
    )


def has_known_state(record: Path, header: Header) -> bool:
    """Whether an attempt's files tell how it ended. At first only the heartbeat did, which may be gone."""
    return header.has_events or heartbeat_path(record).exists()


def _upgraded_source(source: Source) -> Source:
    text, loops = masked_line(source.text), source.loops
    if loops is None:  # a comprehension still shows in the line itself
        loops = [(source.line, source.line)] if re.search(r"\S for .+ in ", text) else []
    return replace(source, text=text, loops=loops)


def _masked_event(event: Event) -> Event:
    if "guard" not in event.details:
        return event
    return replace(event, details=event.details | {"guard": masked_line(event.details["guard"])})
