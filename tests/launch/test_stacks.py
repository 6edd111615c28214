import gc
import threading
import time

import dpcourse as dp
from dpcourse.launch.stacks import stack_through_backward


def test_a_rank_survives_a_collection_while_its_stack_is_read():
    def work():
        main, stacks = threading.get_ident(), []

        def look():
            while len(stacks) < 50:
                stacks.append(stack_through_backward(main))

        def let_go_of_the_gil(*_):  # as freeing a tensor does
            if threading.get_ident() != main:
                time.sleep(1e-4)

        def descend(depth):
            time.sleep(0)
            return [descend(depth - 1) for _ in range(depth > 0)]

        gc.callbacks.append(let_go_of_the_gil)
        gc.set_threshold(1)
        (looking := threading.Thread(target=look)).start()
        while looking.is_alive():
            descend(len(stacks) % 7)
        return any(frame.function == "descend" for stack in stacks for frame in stack)

    assert dp.run(work, world_size=1, device="cpu") == [True]
