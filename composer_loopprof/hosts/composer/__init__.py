"""MosaicML Composer. `binding` is imported with the Profiler; the other modules import Composer."""
