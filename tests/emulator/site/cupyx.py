from tests.emulator.streams import empty_pinned

__all__ = ["empty_pinned"]
