import threading
from concurrent.futures import ThreadPoolExecutor

from tenuto.core import compute_lock


def test_steps_never_overlap_and_a_model_alone_keeps_its_workers():
    rests, inside, met = [], [], threading.Event()
    with compute_lock.held(lambda: rests.append("alone")):
        pass

    def rest():
        rests.append("shared")
        met.set()

    def steps(_):
        for _ in range(50):
            with compute_lock.held(rest):
                inside.append(None)
                assert met.wait(60)
                threading.Event().wait(0.0002)
                assert len(inside) == 1
                inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(steps, range(4)))
    assert set(rests) == {"shared"}
