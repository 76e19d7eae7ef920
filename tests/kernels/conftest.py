from support.compiling import compiling

__all__ = ["compiling"]
