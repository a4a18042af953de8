import threading

import pytest
import torch

from flatscvi._threads import in_threads


def test_cores_take_whole_items_in_order_and_get_their_threads_back():
    torch.set_num_threads(4)
    try:
        seen = list(in_threads(lambda k: (k, torch.get_num_threads(), torch.is_grad_enabled()), range(50), 2))
        assert seen == [(k, 2, False) for k in range(50)]
        with pytest.raises(ZeroDivisionError):
            list(in_threads(lambda k: 1 / k, range(50), 50))
        (later := threading.Thread(target=lambda: seen.append(torch.get_num_threads()))).start()
        later.join()
        assert seen[-1] == torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(1)
