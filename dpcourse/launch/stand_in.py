"""A program that empties the pipes in its arguments while the caller of `dp.run` is suspended.

Once its stdin closes, it hands over the end of each. It imports nothing of ours, to start at once.
"""

import os
import pickle
import selectors
import sys

_KEPT = 2**24  # bytes of each pipe


def main(pipes: list[int]) -> None:
    kept, cut = {pipe: bytearray() for pipe in pipes}, set()
    selector = selectors.DefaultSelector()
    for pipe in (0, *pipes):
        selector.register(pipe, selectors.EVENT_READ)
    while 0 not in (ready := [key.fd for key, _ in selector.select()]):
        for pipe in ready:
            kept[pipe] += (data := os.read(pipe, 1 << 16))
            if not data:
                selector.unregister(pipe)
            elif len(kept[pipe]) > _KEPT:
                del kept[pipe][:-_KEPT]
                cut.add(pipe)
    for pipe in cut:
        kept[pipe][:0] = b"(the start of what was printed during the suspension is lost)\n"
    pickle.dump(list(kept.items()), sys.stdout.buffer)


if __name__ == "__main__":
    main([int(pipe) for pipe in sys.argv[1:]])
