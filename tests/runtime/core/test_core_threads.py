import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import popxl
import popxl.ops as ops


def test_threads_build_at_once(device):
    all_inside = threading.Barrier(3, timeout=30)

    def build_and_run(number):
        ir = popxl.Ir(replication=1)
        with ir.main_graph, popxl.in_sequence():
            all_inside.wait()
            stream = popxl.d2h_stream((), popxl.float32)
            ops.host_store(stream, popxl.variable(np.float32(number)) * 2)
            all_inside.wait()
        with popxl.Session(ir, device) as session:
            return float(session.run()[stream])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(build_and_run, range(3))) == [0, 2, 4]
