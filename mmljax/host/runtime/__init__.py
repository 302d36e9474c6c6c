"""Running programs on every core and device, and keeping them between processes."""

from mmljax.core import programs
from mmljax.host.runtime import disk
from mmljax.host.runtime.copies import copy_to
from mmljax.host.runtime.mappings import Watch

programs.cache.store = programs.Store(disk.load, disk.save, copy_to, Watch().make_room)
