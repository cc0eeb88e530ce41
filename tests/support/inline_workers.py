import pickle
import time
from collections import deque

from isotropy_icl._devices import resolve_device
from isotropy_icl.runs.job import compute_job


class InlineWorkers:
    """Computes in this process, which spares a test the seconds that importing torch takes."""

    def __init__(self, count, device):
        self.device = resolve_device("cpu" if device == "auto" else device)
        self.inbox = deque()

    def has_room(self):
        return not self.inbox

    def submit(self, job):
        job = pickle.loads(pickle.dumps(job))
        self.inbox.append((job, compute_job(job, lambda event: self.inbox.append((job, event)))))

    def events(self, timeout):
        if self.inbox:
            yield self.inbox.popleft()
        else:
            time.sleep(0.02)

    def close(self):
        pass
