"""Container members: archive entries, attachments and embedded objects."""

from reshelve.content.containers.limits import LimitTracker
from reshelve.content.containers.registry import is_archive, is_container, iter_members
from reshelve.content.containers.streams import spool_stream

__all__ = ["LimitTracker", "is_archive", "is_container", "iter_members", "spool_stream"]
