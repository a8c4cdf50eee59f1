"""A process may usually have 1,024 files and sockets open until it asks for more."""

import resource


def make_room_for(count: int) -> None:
    """Raise the limit, as far as the system allows, if so many would take a good part of it."""
    limit, highest_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit != resource.RLIM_INFINITY and count > limit // 8:
        wanted = limit + count
        if highest_limit != resource.RLIM_INFINITY:
            wanted = min(wanted, highest_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, highest_limit))
